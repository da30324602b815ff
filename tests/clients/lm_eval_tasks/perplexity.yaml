task: slipstream_perplexity
tag: slipstream
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/clients/lm_eval_tasks/passages.jsonl
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list:
  - metric: byte_perplexity
  - metric: bits_per_byte
