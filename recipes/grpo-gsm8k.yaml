# GRPO on GSM8K, sized for four GPUs of 80 GB: one for each island, and one for each one's worker.
# It has never been run at this size, nor on a GPU.
#
#   diloco-sparse compare grpo-gsm8k data.train=gsm8k/train.jsonl data.held_out=gsm8k/test.jsonl
#
# The files are in the openai/grade-school-math repository on GitHub.
model: Qwen/Qwen2.5-1.5B-Instruct
islands: 2
rounds: 40
sync_every: 8
eval_every: 5
checkpoint_every: 10
data:
  train: ???
  seq_len: 512
  held_out_sequences: 512
  batch_size: 32
inner:
  lr: 1e-6
rl:
  reward: tasks/gsm8k.py:reward
  group_size: 8
  answer_tokens: 512
  rollout_prompts: 32
  train_prompts: 1
