#!/usr/bin/env bash
# Checks and measures reflexd on a GPU. `benches/gpu.sh --help` has the details.
exec python3 "$(dirname "$0")/gpu.py" "$@"
