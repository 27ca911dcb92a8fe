#!/usr/bin/env bash
# Fills build/gpu with all that tools/gpu_run.sh needs on a GPU machine without a network.
# This needs nvcc and a network, but no GPU.
#
#   tools/gpu_build.sh [PYTHON]    PYTHON has the GPU machine's version (default: python3.12)
set -euo pipefail
python=$("${1:-python3.12}" -c 'import sys; print(sys.executable)')
cd "$(dirname "$0")/.."
bundle=build/gpu
work=build/gpu-work  # kept, so that a second build compiles only what changed
limit_mb=50

rm -rf "$bundle"
mkdir -p "$bundle/wheels"
[ -d "$work/venv" ] || "$python" -m venv "$work/venv"
export PATH="$PWD/$work/venv/bin:$PATH" CMAKE_GENERATOR=Ninja PIP_DISABLE_PIP_VERSION_CHECK=1
pip install --quiet 'pip>=23.1' 'cmake>=3.25' ninja 'scikit-build-core>=0.11' 'nanobind>=2.9'

echo "== the wheel, and those that it and the tests need"
pip wheel --quiet --no-build-isolation --config-settings=build-dir="$work" --no-deps \
  --wheel-dir "$bundle/wheels" .
pip download --quiet --only-binary=:all: --dest "$bundle/wheels" \
  "$bundle"/wheels/tilewright-*.whl pytest pytest-xdist hypothesis
pip install --quiet --no-index --find-links "$bundle/wheels" --force-reinstall tilewright
if ! python -c 'from tilewright import _core; raise SystemExit(not _core.gpu_info()["toolkit"])'; then
  echo "$0: the wheel has no CUDA back end; put nvcc on the PATH and remove $work" >&2
  exit 1
fi
rm "$bundle"/wheels/numpy-*.whl  # the GPU machine's own goes with its PyTorch

echo "== the C++ tests"
cmake --preset test >/dev/null
cmake --build --preset test --target tilewright_tests
strip -o "$bundle/tilewright_tests" build/test/tests/cpp/tilewright_tests
gzip "$bundle/tilewright_tests"

size_mb=$(du -sm "$bundle" | cut -f1)
echo "== $bundle holds $size_mb MB, of at most $limit_mb"
[ "$size_mb" -le "$limit_mb" ]
