#!/usr/bin/env bash
# Runs the three CPU workloads on Slipstream and on llama.cpp, in turns, and prints the table.
# Usage: benchmarks/against_llama_cpp.sh LLAMA_SERVER MODEL.gguf [RESULTS_FOLDER]
set -euo pipefail

llama_server=${1:?the path of llama-server}
gguf=${2:?the path of SmolLM2-360M-Instruct in Q8_0}
results=${3:-benchmarks/results}
model=HuggingFaceTB/SmolLM2-360M-Instruct
bin=$(dirname "$0")/../.venv/bin
logs=$(mktemp -d)
mkdir -p "$results"
trap 'kill $(jobs -p) 2>/dev/null' EXIT

wait_for() { # The port, and the process that should open it.
  until curl -sf "http://127.0.0.1:$1/health" >/dev/null; do
    kill -0 "$2" || { cat "$logs"/*; exit 1; }
    sleep 1
  done
}

"$bin/slipstream" serve $model --quantization int8 --port 18000 --grpc-port 0 2>"$logs/slipstream" &
wait_for 18000 $!

# Name, clients, requests, tokens in, tokens out, and llama.cpp's fastest flags for that load.
while read -r name clients requests input output flags; do
  # shellcheck disable=SC2086
  "$llama_server" -m "$gguf" --alias $model --host 127.0.0.1 --port 18080 -t "$(nproc)" \
    -np "$clients" -c 4608 --cache-ram 0 $flags >"$logs/llama" 2>&1 </dev/null &
  llama=$!
  wait_for 18080 $llama
  for round in 1 2 3; do
    seed=$((RANDOM * 32768 + RANDOM)) # New prompts each round, and the same for both servers.
    for server in "slipstream 18000 Slipstream int8" "llama-cpp 18080 llama.cpp Q8_0"; do
      read -r file port label <<<"$server"
      "$bin/slipstream-bench" run --base-url "http://127.0.0.1:$port" --label "$label" \
        --max-concurrency "$clients" --num-prompts "$requests" --input-len "$input" \
        --output-len "$output" --seed $seed --out "$results/cpu-$name-$file-$round.json" >&2
    done
  done
  kill $llama
  wait $llama || true
done <<'WORKLOADS'
single 1 3 128 128 -fa off
batch 16 32 128 128 -fa on -kvu
prompt-heavy 4 8 1024 16 -fa on
WORKLOADS

"$bin/slipstream-bench" report "$results"/cpu-*.json
