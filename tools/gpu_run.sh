#!/usr/bin/env bash
# Runs the tests, the benchmark and compute-sanitizer on the first GPU, from what tools/gpu_build.sh
# left in build/gpu. It needs python3 with PyTorch and NumPy, and no network. It goes on after a
# failure, prints a summary last, and exits 1 if anything failed.
#
#   tools/gpu_run.sh LOG_FOLDER [STAGE...]    the default is all stages, the most informative first
#   tools/gpu_run.sh --list                   prints the steps for a Hopper GPU, and runs nothing
#
# Stages run one after another. Each is stopped after STAGE_SECONDS (default: 210), and has one log.
# shellcheck disable=SC2317  # The stages are called by name.
set -uo pipefail
all_stages=(kernels bench operators layers sanitizer large peers)

# ---- The stages. Few of a stage's processes share the GPU, since they must take turns on it. ----

tilewright=(python3 -m tilewright)
pytest=(python3 -m pytest -p xdist -p hypothesispytest -p no:cacheprovider -q --tb=short
  --continue-on-collection-errors -o faulthandler_timeout=90)  # The last names a test that hangs.

# python_step GROUP WORKERS: tests/python/gpu_groups.py says which tests each group has.
python_step() {
  step "python $1" "${pytest[@]}" "--group=$1" -n "$2" --dist worksteal --durations=5
}

# Every kernel on small inputs. The C++ tests pass on the stand-in, so a failure there shows
# where it differs from a GPU.
stage_kernels() {
  local shards=2
  for tier in "${tiers[@]}"; do
    for ((shard = 0; shard < shards; ++shard)); do
      GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard step "cpp $tier $((shard + 1))/$shards" \
        "$cpp_tests" --gtest_filter="*/cuda_$tier" &
    done
    python_step "kernels-$tier" 2 &
  done
}

# The benchmark has the GPU to itself. A faulty kernel spoils its process, so each family has its own.
stage_bench() {
  for family in mx experts softmax mhc finite scatter graph; do
    step "bench $family" "${tilewright[@]}" bench "$family" --device cuda --no-compile
  done
}

# Full sizes, streams, graphs, autograd and the compiler.
stage_operators() {
  for tier in "${tiers[@]}"; do python_step "operators-$tier" 4 & done
}

# Layers, models and loss scaling. The CPU's tests run beside them, under this machine's packages.
stage_layers() {
  python_step layers 2 &
  CUDA_VISIBLE_DEVICES='' python_step host 10 &
  step "cpp host" "$cpp_tests" --gtest_brief=1 --gtest_filter='-*/cuda_*' &
}

# Without PyTorch's cache each tensor is an allocation of its own, whose ends memcheck knows.
# Failed API calls are no finding: PyTorch probes with some, and ours become exceptions.
stage_sanitizer() {
  for tool in memcheck racecheck; do
    for tier in "${tiers[@]}"; do
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "$tool $tier" \
        compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 20 --launch-timeout 0 \
        --report-api-errors no --kernel-name kernel_substring=tilewright \
        "${pytest[@]}" "--group=kernels-$tier" -k 'not replay' &
    done
  done
}

# Tensors past 2^31 elements, which take gigabytes each.
stage_large() {
  for tier in "${tiers[@]}"; do python_step "large-$tier" 1 & done
}

# What the default tier must beat: the other tiers, and torch.compile where it is the best peer.
stage_peers() {
  for tier in "${tiers[@]:1}"; do
    for family in mx experts softmax; do
      TILEWRIGHT_CUDA_TIER=$tier step "bench $family $tier" \
        "${tilewright[@]}" bench "$family" --device cuda --no-compile
    done
  done
  step "bench mhc compiled" "${tilewright[@]}" bench mhc --device cuda
}

if [[ $* == --list ]]; then
  tiers=(hopper portable) cpp_tests=tilewright_tests
  step() { echo "$stage, $1: ${*:2}"; }
  for stage in "${all_stages[@]}"; do
    "stage_$stage"
    wait
  done
  exit
fi

# ---- Running them ----

usage() {
  echo "usage: $0 LOG_FOLDER [STAGE...], where a stage is one of: ${all_stages[*]}" >&2
  exit 2
}
[[ $# -ge 1 && $1 != -* ]] || usage
stages=("${@:2}")
[ $# -ge 2 ] || stages=("${all_stages[@]}")
for stage in "${stages[@]}"; do
  declare -F "stage_$stage" >/dev/null || usage
done
mkdir -p "$1" && logs=$(realpath "$1") && cd "$(dirname "$0")/.." && work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
rm -f "$logs/summary.log"
cpp_tests=$work/tests

export PYTHONPATH="$work/site" PYTHONUNBUFFERED=1
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1  # the machine's plugins may warn, and warnings are errors
export TILEWRIGHT_SKIP_MISSING=1  # of transformers, gguf and the like: see tests/python/extras.py
export OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=2  # steps share the cores
unset TILEWRIGHT_CUDA_TIER

begin() {
  stage=$1 deadline=$((SECONDS + ${STAGE_SECONDS:-210}))
  rm -f "$logs/$stage.log"
}

# step TITLE COMMAND...: steps may run side by side, so each adds its output only when it has ended.
step() {
  local title=$1 start=$SECONDS status=124 output verdict
  output=$(mktemp -p "$work")
  if ((start < deadline)); then  # Interrupted, pytest still reports what it has found.
    timeout --signal=INT --kill-after=10 $((deadline - start)) "${@:2}" >"$output" 2>&1
    status=$?
  fi
  case $status in
    0) verdict=ok ;;
    124 | 137) verdict=TIMEOUT ;;
    *) verdict=FAILED ;;
  esac
  flock "$work" cat <(printf '\n== %s: %s\n' "$title" "$verdict") "$output" >>"$logs/$stage.log"
  printf '%-7s %-9s %-26s %3d s  %s\n' "$verdict" "$stage" "$title" $((SECONDS - start)) \
    "$(tail -n 1 "$output" | tr -s ' ' | cut -c 1-100)" >>"$logs/summary.log"
  return $status
}

finish() {
  printf '\n== summary, after %d s; the logs are in %s\n' "$SECONDS" "$logs"
  cat "$logs/summary.log"
  ! grep -qv '^ok ' "$logs/summary.log"
  exit
}

# Without a GPU the tests would skip themselves and pass, so this must stop the run.
set_up() {
  step install python3 -m pip install --quiet --no-index --no-deps --no-compile \
    --no-cache-dir --target "$work/site" build/gpu/wheels/*.whl || return
  gunzip <build/gpu/tilewright_tests.gz >"$cpp_tests" && chmod +x "$cpp_tests"
  step info "${tilewright[@]}" info
  step tiers python3 -c '
from tilewright import _core
info = _core.gpu_info()
tiers = info["gpus"] and info["gpus"][0]["tiers"]
print(*reversed(tiers))  # The default comes first.
raise SystemExit(0 if tiers else info["reason"] or "the GPU is too old")' || return
  read -ra tiers < <(tail -n 1 "$logs/setup.log")
  # If even this fails, every stage would only repeat its error.
  step "one call" python3 -c '
import torch, tilewright as tw
flag = tw.non_finite_check([torch.tensor([1, torch.nan], device="cuda")])
raise SystemExit(flag.item() != 1)'
}

begin setup
set_up || {
  cat "$logs/setup.log"
  finish
}
for name in "${stages[@]}"; do
  begin "$name"
  "stage_$stage"
  wait
  case $stage in
    bench | peers) grep -Ev '^[0-9]+/[0-9]+ ' "$logs/$stage.log" | tr -s ' ' ;;
    *) grep -E '^(FAILED|ERROR) |^\[  FAILED  \].* ms\)$' "$logs/$stage.log" | cut -c 1-200 | head -n 20 ;;
  esac
done
finish
