#!/usr/bin/env bash
# Runs the tests, compute-sanitizer and the benchmark on every tier of the first GPU, from what
# tools/gpu_build.sh left in build/gpu. It needs python3 with PyTorch and NumPy, and no network.
# It goes on after a failure, prints a summary last, and exits 1 if anything failed.
#
#   tools/gpu_run.sh LOG_FOLDER [STAGE...]    stages: cpp python sanitizer bench (default: all)
#
# TIME_LIMIT is the seconds after which any one step is stopped (default: 130).
set -uo pipefail
usage() {
  echo "usage: $0 LOG_FOLDER [cpp] [python] [sanitizer] [bench]" >&2
  exit 2
}
[ $# -ge 1 ] || usage
stages=("${@:2}")
[ $# -ge 2 ] || stages=(cpp python sanitizer bench)
for stage in "${stages[@]}"; do
  [[ $stage =~ ^(cpp|python|sanitizer|bench)$ ]] || usage
done
mkdir -p "$1" && logs=$(realpath "$1") && cd "$(dirname "$0")/.." && work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
rm -f "$logs"/{summary,setup,cpp,python,memcheck,racecheck,bench}.log

export PYTHONPATH="$work/site" PYTHONUNBUFFERED=1
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1  # the machine's plugins may warn, and warnings are errors
export TILEWRIGHT_SKIP_MISSING=1  # of transformers, gguf and the like: see tests/python/extras.py
export OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=2  # steps share the cores
tilewright=(python3 -m tilewright)
pytest=(python3 -m pytest -p xdist -p hypothesispytest -p no:cacheprovider -q --tb=short
  -o faulthandler_timeout=60)  # names a test that hangs

# step LOG TITLE COMMAND...: steps run side by side, so each adds its output only when it has ended.
step() {
  local log=$1 title=$2 start=$SECONDS output status verdict
  output=$(mktemp -p "$work")
  # Interrupted, pytest still reports what it has found.
  timeout --signal=INT --kill-after=10 "${TIME_LIMIT:-130}" "${@:3}" >"$output" 2>&1
  status=$?
  case $status in
    0) verdict=ok ;;
    124 | 137) verdict=TIMEOUT ;;
    *) verdict=FAILED ;;
  esac
  flock "$work" cat <(printf '\n== %s: %s\n' "$title" "$verdict") "$output" >>"$logs/$log.log"
  printf '%-7s %-26s %3d s  %s\n' "$verdict" "$title" $((SECONDS - start)) \
    "$(tail -n 1 "$output" | cut -c 1-100)" >>"$logs/summary.log"
  return $status
}

finish() {
  printf '\n== summary, after %d s; the logs are in %s\n' "$SECONDS" "$logs"
  sort -b -k 2 "$logs/summary.log"
  ! grep -qv '^ok ' "$logs/summary.log"
  exit
}

# Without a GPU the tests would skip themselves and pass, so this must stop the run.
set_up() {
  step setup "setup install" python3 -m pip install --quiet --no-index --no-deps --no-compile \
    --no-cache-dir --target "$work/site" build/gpu/wheels/*.whl || return
  gunzip <build/gpu/tilewright_tests.gz >"$work/tests" && chmod +x "$work/tests"
  step setup "setup info" "${tilewright[@]}" info
  step setup "setup tiers" python3 -c '
from tilewright import _core
info = _core.gpu_info()
tiers = info["gpus"] and info["gpus"][0]["tiers"]
print(*tiers)
raise SystemExit(0 if tiers else info["reason"] or "the GPU is too old")' || return
  read -ra tiers < <(tail -n 1 "$logs/setup.log")
}

start_cpp() {
  for tier in "${tiers[@]}"; do
    for shard in 0 1; do
      GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=$shard step cpp "cpp $tier $((shard + 1))/2" \
        "$work/tests" --gtest_filter="*/cuda_$tier" &
    done
  done
  step cpp "cpp others" "$work/tests" --gtest_brief=1 --gtest_filter='-*/cuda_*' &
}

# A faulty kernel takes its whole process down, so each tier has processes of its own.
start_python() {
  local shared=(-n 3 --dist worksteal --durations=5)
  for tier in "${tiers[@]}"; do
    step python "python $tier" "${pytest[@]}" -k "cuda-$tier" -m 'not slow' "${shared[@]}" &
    step python "python $tier slow" "${pytest[@]}" -k "cuda-$tier" -m slow &  # gigabytes each
  done
  step python "python others" "${pytest[@]}" -k 'not cuda-' "${shared[@]}" &
}

# Without PyTorch's cache each tensor is an allocation of its own, whose ends memcheck knows.
# Failed API calls are no finding: PyTorch probes with some, and ours become exceptions.
start_sanitizer() {
  for tool in memcheck racecheck; do
    for tier in "${tiers[@]}"; do
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 step $tool "$tool $tier" \
        compute-sanitizer --tool $tool --error-exitcode 1 --print-limit 20 --launch-timeout 0 \
        --report-api-errors no --kernel-name kernel_substring=tilewright \
        "${pytest[@]}" tests/python/test_cuda_{kernels,training}.py -k "cuda-$tier and not replay" &
    done
  done
}

if ! set_up; then
  cat "$logs/setup.log"
  finish
fi
for stage in "${stages[@]}"; do
  case $stage in
    cpp) start_cpp ;;
    python) start_python ;;
    sanitizer) start_sanitizer ;;
  esac
done
wait

# The benchmark has the GPU to itself.
if [[ ${stages[*]} == *bench* ]]; then
  for tier in "${tiers[@]}"; do
    TILEWRIGHT_CUDA_TIER=$tier step bench "bench $tier" \
      "${tilewright[@]}" bench --device cuda --no-compile
  done
  grep -Ev '^[0-9]+/[0-9]+ ' "$logs/bench.log" | tr -s ' '
fi
finish
