#!/bin/sh
# pytest on the cpu backend, with generated C under GCC's AddressSanitizer and UBSan.
# The first report ends the process. tests/sanitized.py says how buffers are guarded.
set -eu
cc=${CC:-cc}
runtime=$($cc -print-file-name=libasan.so)
[ -e "$runtime" ] || { echo "error: $cc has no libasan.so; this needs GCC on Linux" >&2; exit 1; }

# The compiler itself runs without the runtime. Checks that are calls compile faster.
export CC="env LD_PRELOAD= $cc -Og -fsanitize=address,undefined,float-cast-overflow \
  -fno-sanitize-recover=all --param asan-instrumentation-with-call-threshold=0"
export ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16
# The runtime looks for C++ exceptions only once, as it starts.
LD_PRELOAD="$runtime $($cc -print-file-name=libstdc++.so)" \
  exec python -m pytest -p sanitized --capture=sys --backend cpu "$@"
