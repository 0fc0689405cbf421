# GRPO on a task that two CPU cores learn in minutes: "8291 ends in " is to be answered with "1".
#
#   diloco-sparse compare grpo
#
# docs/guides/rl.md says how to bring your own prompts and reward.
model: HuggingFaceTB/SmolLM2-135M-Instruct
islands: 2
rounds: 12
sync_every: 4
eval_every: 2
data:
  train: tasks/last_digit.py:prompts
  held_out_sequences: 400
  batch_size: 16
inner:
  lr: 5e-6
rl:
  reward: tasks/last_digit.py:reward
  group_size: 32  # They share the prompt's forward pass, so answers of one token are nearly free.
  answer_tokens: 1
  rollout_prompts: 64
  train_prompts: 16
