#!/usr/bin/env bash
# Everything that needs a real NVIDIA GPU: the CUDA tests, racecheck and the benchmark.
# It uses the python3 on PATH, which needs CuPy, torch, onnxruntime, matplotlib and pytest, and no
# network. Results go to build/benchmark.
# WHEELS may name a folder of wheels for dependencies that this Python lacks.
# MODELS may name ONNX files, or those of the benchmark's models that are already downloaded. Without
# it, an encoder of MiniLM's size gets random weights.
set -uo pipefail
cd "$(dirname "$0")/.."
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
pip="python3 -m pip install --quiet --no-index --no-deps --target $site"
[ -z "${WHEELS:-}" ] || $pip "$WHEELS"/*.whl || exit
$pip --no-build-isolation . || exit
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
python3 -m treadle doctor --backend cuda || exit

status=0
python3 -m pytest -q --backend cuda --gpu -m "not download" || status=1
python3 -m pytest -q --backend cuda --gpu tests/torch/test_tensors.py || status=1
compute-sanitizer --tool racecheck --error-exitcode 1 \
  python3 -m pytest -q --backend cuda --gpu tests/backends/test_{conformance,models}.py \
  -k "test_barriers_ or random_kernels or test_models" -m "not download" || status=1
[ -n "${MODELS:-}" ] || python3 tests/encoder.py "${MODELS:=$site/encoder.onnx}"
bench="python3 benchmarks/run.py --device cuda"
$bench --suites kernels everyday --output build/benchmark/kernels || status=1
$bench --workloads $MODELS --output build/benchmark/models || status=1
exit $status
