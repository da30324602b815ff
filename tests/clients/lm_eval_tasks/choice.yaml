task: slipstream_choice
tag: slipstream
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/clients/lm_eval_tasks/questions.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: label
metric_list:
  - metric: acc
  - metric: acc_norm
