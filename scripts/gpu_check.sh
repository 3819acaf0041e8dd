#!/usr/bin/env bash
# Builds for the GPU at hand with the installed torch, then runs the tests, compute-sanitizer and
# the benchmarks. Needs no network. Every stage has a time limit, and runs even if another failed.
set -uo pipefail

python=${PYTHON:-python3}
out=${1:?usage: gpu_check.sh RESULTS_FOLDER}
mkdir -p "$out"
: >"$out/summary.txt"

arch=$("$python" -c 'import torch; print("%d.%d" % torch.cuda.get_device_capability())' 2>/dev/null) ||
  { echo "gpu-check: the torch of $python sees no GPU" >&2; exit 1; }

stage() { # name, log, seconds, command...
  local began=$SECONDS result=passed
  echo "== $1: ${*:4}" >>"$out/$2"
  # SIGINT, so that pytest still prints the failures it has seen.
  timeout -s INT -k 8 "$3" "${@:4}" >>"$out/$2" 2>&1 || result="FAILED with status $?"
  echo "$1: $result in $((SECONDS - began)) s ($2)" | tee -a "$out/summary.txt"
  [[ $result == passed ]]
}

rm -f "$out"/{build,tests,memcheck,racecheck,synccheck,benchmarks}.log
TORCH_CUDA_ARCH_LIST=$arch stage build build.log 120 "$python" setup.py build_ext --inplace ||
  { grep -m 10 -i error "$out/build.log"; exit 1; }
{
  echo "commit $(git describe --always --dirty 2>/dev/null || echo unknown)"
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
  "$python" -c 'from rlhf_ext._cli import main; main(["info"])'
} | tee -a "$out/summary.txt"

# The ignored tests use no GPU, and import packages that may be missing.
pytest=("$python" -m pytest -q -m "gpu and not download" -p no:cacheprovider --tb=short
  --ignore tests/feedback --ignore tests/train/test_command.py)
export OMP_NUM_THREADS=2

stage tests tests.log 220 "${pytest[@]}" --ignore tests/test_gpu.py &
for tool in memcheck racecheck synccheck; do
  # Without torch's cache each tensor is an allocation of its own, so an overrun is out of bounds.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage "$tool" "$tool.log" 220 \
    compute-sanitizer --tool "$tool" --error-exitcode 9 --kernel-name kns=rlhf \
    "${pytest[@]}" tests/ops \
    -k "against_the_loop and not option or unfused or every_skew or empty or bad_offsets" &
done
wait

# These two have the card to themselves, as they depend on timing.
stage streams tests.log 60 "${pytest[@]}" tests/test_gpu.py
stage benchmarks benchmarks.log 110 "$python" -m pytest -q -p no:cacheprovider benchmarks \
  --results "$out/speed-cuda.json"
stage memory benchmarks.log 20 "$python" -m benchmarks.memory --results "$out/memory-cuda.json"

! grep -q FAILED "$out/summary.txt"
