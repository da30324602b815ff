"""Compares two runs of `lm_eval --log_samples`, request by request.

The tasks in lm_eval_tasks are model-written and model-labelled. They compare two back ends, and
say little about a model. Serve MODEL with `--dtype float32`, and run from the repository's root:

    pip install 'lm-eval[api,hf]==0.4.13'
    TASKS="--include_path tests/clients/lm_eval_tasks --tasks slipstream --log_samples"
    lm_eval --model local-completions $TASKS --batch_size 4 --output_path served \\
      --model_args model=$MODEL,base_url=http://localhost:8000/v1/completions,max_length=66
    lm_eval --model hf $TASKS --device cpu --output_path reference \\
      --model_args pretrained=$MODEL,dtype=float32,max_length=64
    python tests/clients/compare_lm_eval.py reference served

The harness's API back end subtracts 2 from `max_length`, so 66 and 64 give the same windows.
"""

import json
import sys
from pathlib import Path

TOLERANCE = 1e-4  # A share of the score, for float32 on both sides.


def answers(folder, task):
    newest = max(Path(folder).rglob(f"samples_slipstream_{task}_*.jsonl"))
    samples = sorted(map(json.loads, newest.read_text().splitlines()), key=lambda x: x["doc_id"])
    return [answer for sample in samples for [answer] in sample["resps"]]


def main(*folders):
    choices, passages, texts = (
        list(zip(*(answers(folder, task) for folder in folders), strict=True))
        for task in ("choice", "perplexity", "generation")
    )
    scores = [(a[0], b[0]) for a, b in choices] + passages
    gap = max(abs(float(a) / float(b) - 1) for a, b in scores)
    exact = [(a[1], b[1]) for a, b in choices] + texts
    unequal = [(a, b) for a, b in exact if a != b]
    print(f"{len(scores)} loglikelihoods differ by at most {gap:.1e} of their size")
    print(f"Of {len(choices)} greedy flags and {len(texts)} texts, these differ: {unequal}")
    return int(gap > TOLERANCE or bool(unequal))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
