"""Write a program as a C file, a header and a weights file, which need no Python."""

import hashlib
import platform
import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle import InputError
from treadle.ir import Index, TensorType, format_index
from treadle.plugins.cpu._host_calls import host_symbols, wrappers
from treadle.plugins.cpu._tables import is_known, literal, tables
from treadle.runtime import Export, Exported

_MAGIC, _VERSION = "TREADLEW", 1
_NATIVE = "-march" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu"
_FLAGS = f"-O2 {_NATIVE}=native -ffp-contract=off -fno-math-errno -fno-trapping-math -Wno-psabi"
_TAKEN = (
    # These would repeat a name of the C library or of the pool, such as `timer_create`.
    "epoll exit memfd pthread thrd timer timerfd treadle tss"
    # Under `-I`, these would hide a system header.
    " alloca assert complex ctype endian errno error fcntl features fenv float inttypes limits"
    " locale malloc math memory sched search setjmp signal stdalign stdarg stdatomic stdbool"
    " stddef stdint stdio stdlib string strings threads time unistd wchar wctype"
)


def _template(file: str, name: str) -> str:
    spellings = {"prefix": name, "PREFIX": name.upper()}
    text = Path(__file__).with_name(file).read_text()
    return re.sub(r"\b(prefix|PREFIX)(?=_|\.[ch]\b)", lambda found: spellings[found[0]], text)


def _summary(export: Export, build: str) -> str:
    """The comment that opens the header."""
    names: Mapping[Index, str] = {size: f"sizes[{k}]" for k, size in enumerate(export.plan.sizes)}

    def spelled(extent: Index) -> str:
        return format_index(extent, names) if is_known(extent, export.plan) else "?"

    def listed(kind: str, ports: Sequence[tuple[str, int, TensorType]]) -> list[str]:
        return [
            f"{kind}[{k}] {literal(name)}: {type_.dtype}({', '.join(map(spelled, type_.shape))})"
            for k, (name, _, type_) in enumerate(ports)
        ]

    lines = [
        *(f"sizes[{k}] {literal(label)}" for k, label in enumerate(export.sizes)),
        *listed("inputs", export.inputs),
        *listed("outputs", export.outputs),
        *(f"needs {format_index(index, names)} >= 0" for index, _ in export.requirements),
        *(f"calls {symbol}, which you must link" for symbol in host_symbols(export.plan)),
    ]
    rows = "".join(f" *   {line}\n" for line in lines)
    return f"/* Written by treadle export. Build with:\n *   {build}\n *\n{rows} */\n\n"


def export_c(export: Export) -> Exported:
    name, upper = export.name, export.name.upper()
    if name in _TAKEN.split():
        raise InputError(
            f"the name {name!r} would clash with a C library's. Choose another --name."
        )
    build = f"cc {_FLAGS} main.c {name}.c -pthread -lm"
    # A definition takes the linkage of an earlier declaration, so no kernel leaves the file.
    declarations = "".join(
        f"static void {kernel}(void* const*, const long long*, long long, long long);\n"
        for kernel, _ in export.kernels
    )
    before, _, after = _template("export.c", name).partition("/* TABLES */\n")
    parts = [
        _template("pool.c", name),
        _template("driver.c", name),
        declarations,
        export.source + wrappers(export.plan),
        before + tables(export) + after,
    ]
    body = "\n".join(parts)

    stored = [export.weights[slot] for slot in sorted(export.weights)]
    hashed, checksum = hashlib.sha256(body.encode()), 0
    for data in stored:
        hashed.update(data)
        checksum = zlib.crc32(data, checksum)
    identity = hashed.hexdigest()[:32]
    extents = [extent for _, _, type_ in export.outputs for extent in type_.shape]
    macros = {
        "EXPORT_ID": f"0x{identity[:15]}",
        "SIZE_COUNT": len(export.sizes),
        "INPUT_COUNT": len(export.inputs),
        "OUTPUT_COUNT": len(export.outputs),
        "DATA_DECIDES_SHAPES": int(not all(is_known(extent, export.plan) for extent in extents)),
        "MAX_RANK": max(1, *(len(t.shape) for _, _, t in (*export.inputs, *export.outputs))),
    }
    header = _template("export.h", name).replace(
        "/* MACROS */", "\n".join(f"#define {upper}_{key} {value}" for key, value in macros.items())
    )
    source = (
        f"/* Written by treadle export. {name}.h says how to build and call it. */\n\n"
        f"{_template('export_prelude.c', name)}"
        f'#define MAGIC "{_MAGIC}"\n#define VERSION {_VERSION}\n'
        f'#define IDENTITY "{identity}"\n#define CHECKSUM {checksum:#x}u\n\n'
        f"#if {upper}_EXPORT_ID != {macros['EXPORT_ID']}\n"
        f'#error "{name}.h belongs to another export than this file"\n#endif\n\n{body}'
    )
    head = struct.pack("<8sQ32s", _MAGIC.encode(), _VERSION, identity.encode())
    files = {
        f"{name}.h": [memoryview((_summary(export, build) + header).encode())],
        f"{name}.c": [memoryview(source.encode())],
        f"{name}.weights": [memoryview(head), *stored],
    }
    return Exported(files, build)
