#!/usr/bin/env bash
# Everything that needs a real NVIDIA GPU, on a machine that may have no network. Try --help.
exec python3 "$(dirname "$0")/gpu.py" "$@"
