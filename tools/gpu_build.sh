#!/usr/bin/env bash
# Fills build/gpu with all that tools/gpu_run.sh needs on a GPU machine without a network.
# This needs nvcc and a network, but no GPU.
#
#   tools/gpu_build.sh [PYTHON [ARCHITECTURES]]
#
# PYTHON has the GPU machine's version (default: python3.12). ARCHITECTURES is a value of
# TILEWRIGHT_CUDA_ARCHITECTURES. The default, 80;90, runs on any GPU; 90 is enough for Hopper.
set -euo pipefail
python=$("${1:-python3.12}" -c 'import sys; print(sys.executable)')
architectures=${2:-80;90}
cd "$(dirname "$0")/.."
bundle=build/gpu
work=build/gpu-work  # kept, so that a second build compiles only what changed
limit_mb=50
unset PYTHONPATH

rm -rf "$bundle"
mkdir -p "$bundle/wheels"
[ -d "$work/venv" ] || "$python" -m venv "$work/venv"
export PATH="$PWD/$work/venv/bin:$PATH" CMAKE_GENERATOR=Ninja PIP_DISABLE_PIP_VERSION_CHECK=1
pip install --quiet 'pip>=23.1' 'cmake>=3.25' ninja 'scikit-build-core>=0.11' 'nanobind>=2.9'

# The tests and the wheel share a folder, so that the library is compiled once.
echo "== the C++ tests"
cmake --preset test -B "$work" -DTILEWRIGHT_CUDA=ON -DTILEWRIGHT_CUDA_ARCHITECTURES="$architectures" >/dev/null
cmake --build "$work" --target tilewright_tests
strip -o "$bundle/tilewright_tests" "$work/tests/cpp/tilewright_tests"
gzip "$bundle/tilewright_tests"

echo "== the wheel, and those that it and the tests need"
pip wheel --quiet --no-build-isolation --config-settings=build-dir="$work" --no-deps \
  --wheel-dir "$bundle/wheels" .
pip download --quiet --only-binary=:all: --dest "$bundle/wheels" \
  "$bundle"/wheels/tilewright-*.whl pytest pytest-xdist hypothesis
pip install --quiet --no-index --find-links "$bundle/wheels" --force-reinstall tilewright
tilewright info | grep 'CUDA 1'
rm "$bundle"/wheels/numpy-*.whl  # the GPU machine's own goes with its PyTorch

size_mb=$(du -sm "$bundle" | cut -f1)
echo "== $bundle holds $size_mb MB, of at most $limit_mb"
[ "$size_mb" -le "$limit_mb" ]
