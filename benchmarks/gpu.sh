#!/usr/bin/env bash
# Tests and benchmarks for a GPU machine. They need torch with CUDA, and no network. Put missing packages in wheels/.
#
#   benchmarks/gpu.sh --quick
#
# Within 3 minutes, with no model and no corpus: runs the GPU tests, trains and evaluates the toy model, checks the
# fused path's output against the reference path's, and times random weights of three published shapes.
#
#   benchmarks/gpu.sh [MODEL [PREFIX]]
#
# Within 8 minutes: runs the GPU tests, and compares widebeam with CTranslate2 and faster-whisper.
# MODEL translates English to German: a Hugging Face directory or name (t5-small unless given), or a Transformer from
# train.py. PREFIX is its prompt: T5's unless given, so pass "" for a model that has none.
# It needs the corpora in $WIDEBEAM_DATA, and a cached openai/whisper-base (or a directory in $WHISPER).
set -uo pipefail
is_quick=false
[ "${1:-}" = --quick ] && is_quick=true && shift
model=()
[ $# -ge 1 ] && model+=(--model "$([ -d "$1" ] && realpath "$1" || echo "$1")")
[ $# -ge 2 ] && model+=(--prefix "$2")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
failed=0

# Run a command until $1 seconds after the script's start. The interrupt lets it save its results so far.
run_until() {
  timeout --signal=INT --kill-after=5 "$(($1 > SECONDS ? $1 - SECONDS : 1))" "${@:2}" && return
  echo "Failed, or not finished after $1 s: ${*:2}" >&2
  failed=1
  return 1
}

background_pids=()
start_in_background() {
  "$@" &
  background_pids+=($!)
}

wait_for_background_jobs() {
  for pid in "${background_pids[@]}"; do wait "$pid" || failed=1; done
}

# Most of the tests' time goes in compiling kernels, so they run on every core.
run_tests() {
  OMP_NUM_THREADS=1 run_until "$1" "$python" -m pytest -q -m gpu -n auto --maxprocesses 12 --dist worksteal \
    tests/kernels tests/lattice tests/models/test_networks.py tests/runtime/test_{cuda_graphs,gpu_fallback}.py \
    tests/search/test_wide_selection.py tests/training/test_{gradients,training}.py \
    tests/integrations/test_accelerate.py tests/speech/test_whisper.py
}

check_toy_model() {
  local output=build/quick/toy
  rm -rf build/quick
  run_until "$1" "$python" train.py model=transformer device=cuda output=$output &&
    run_until "$1" "$python" evaluate.py checkpoint=$output device=cuda beam.B=5 beam.alpha=0.7 &&
    run_until "$1" "$python" -m benchmarks.quick parity $output
}

run_quick() {
  export HF_HUB_OFFLINE=1
  start_in_background run_tests 140
  start_in_background check_toy_model 140
  # This run compiles the kernels. Only the later one, which has the GPU to itself, is timed.
  start_in_background run_until 140 env WIDEBEAM_RESULTS=build/quick-warm-up "$python" -m benchmarks.quick shapes >/dev/null
  wait_for_background_jobs
  run_until 175 "$python" -m benchmarks.quick shapes
}

run_comparisons() {
  local speech=("$python" -m benchmarks.speech_speed --model "${WHISPER:-openai/whisper-base}") cublas
  # CTranslate2 asks for CUDA 12's cuBLAS by name, and works with CUDA 13's.
  cublas=$("$python" -c 'import pathlib, torch; print(*pathlib.Path(torch.__file__).parents[1].glob("nvidia/**/libcublas.so.1?"))')
  if [ -f "$cublas" ]; then
    mkdir -p build/lib && ln -sf "$cublas" build/lib/libcublas.so.12
    export LD_LIBRARY_PATH="$PWD/build/lib:$(dirname "$cublas")${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
  fi

  # None of these is timed, so they share the machine.
  start_in_background run_tests 150
  start_in_background run_until 150 "${speech[@]}" --prepare
  start_in_background run_until 150 "$python" -m benchmarks.gpu --prepare "${model[@]}"
  wait_for_background_jobs

  # The short parts come first, and the long comparison takes the time that they leave.
  run_until $((SECONDS + 70)) "${speech[@]}" --device cuda --precisions float16 --inputs long clip
  run_until $((SECONDS + 45)) "$python" -m benchmarks.wide --device cuda
  run_until $((SECONDS + 35)) "$python" -m benchmarks.training rate
  run_until $((SECONDS + 30)) "$python" -m benchmarks.profile --device cuda "${model[@]}"
  run_until 470 "$python" -m benchmarks.gpu "${model[@]}"
}

if compgen -G 'wheels/*.whl' >/dev/null; then
  "$python" -m pip install --quiet --no-index --no-deps --upgrade --target build/site wheels/*.whl || exit
  export PYTHONPATH="$PWD/build/site${PYTHONPATH:+:$PYTHONPATH}"
fi
"$python" -c 'import torch; print(torch.cuda.get_device_name())' || exit
if $is_quick; then run_quick; else run_comparisons; fi
echo "Took $SECONDS s"
exit $failed
