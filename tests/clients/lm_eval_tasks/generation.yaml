task: slipstream_generation
tag: slipstream
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/clients/lm_eval_tasks/questions.jsonl
test_split: test
output_type: generate_until
description: "Q: What colour is grass?\nA: Green\nQ: What is the capital of Italy?\nA: Rome\n"
doc_to_text: "Q: {{question}}\nA:"
doc_to_target: answer
generation_kwargs:
  # More than the four that OpenAI allows.
  until: ["\n", ".", ",", ";", "Q:"]
  do_sample: false
  max_gen_toks: 12
filter_list:
  - name: trimmed
    filter:
      - function: remove_whitespace
      - function: take_first
metric_list:
  - metric: exact_match
    ignore_case: true
