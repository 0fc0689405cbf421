# Fine-tunes on GSM8K, or on any .jsonl file with `question` and `answer` in each row:
#
#   diloco-sparse compare gsm8k data.train=gsm8k/train.jsonl data.held_out=gsm8k/test.jsonl
#
# The files are in the openai/grade-school-math repository on GitHub.
model: HuggingFaceTB/SmolLM2-135M-Instruct
islands: 2
rounds: 12
sync_every: 8
eval_every: 2
data:
  train: ???
  seq_len: 128
inner:
  lr: 1e-5
