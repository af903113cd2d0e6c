#!/usr/bin/env bash
# Runs Python with a CUDA build of torch, on the cards of tests/simulated_gpu. `make simulated-gpu` sets that up.
# Usage: run_on_simulated_gpu.sh [ARGUMENT...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$root/build/cuda
simulator=$root/build/dev/simulated_gpu

export LD_PRELOAD=$simulator/libcuda.so.1 LD_LIBRARY_PATH=$simulator
export PYTHONPATH=$folder/packages${PYTHONPATH:+:$PYTHONPATH}
export TORCHTRACE_CACHE_DIR=$folder/cache
exec "$root/.venv/bin/python" "$@"
