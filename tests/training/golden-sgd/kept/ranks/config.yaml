name: ranks
output: runs
model: ./model
from_scratch: false
tokenizer: null
islands: 1
ranks: 2
parallel: fsdp
rounds: 2
sync_every: 2
compressor: visible
compressors: []
weight: equal
balance_steps: false
max_staleness: null
reject_outliers: true
fragments: 1
fragment_sync_delay: 0
fragment_update_alpha: 0.0
seed: 0
seeds: []
device: cpu
backup_device: cpu
compute: fp32
activation_checkpointing: false
eval_every: 1
checkpoint_every: 50
keep_checkpoint: true
max_wait: 3600.0
key_file: null
publish: null
publish_dtype: bf16
data:
  train: text.txt
  held_out: null
  held_out_sequences: 2
  seq_len: 4
  batch_size: 1
  mask_prompts: false
  accumulate: 1
  columns: {}
  config: null
  split: null
  held_out_split: null
  streaming: false
inner:
  lr: 0.01
  weight_decay: 0.0
  clip: 1.0
  warmup_rounds: 0
  schedule: constant
  optimizer: adamw
  betas:
  - 0.9
  - 0.999
outer:
  lr: null
  momentum: null
lora:
  rank: null
  alpha: null
  targets: []
  publish: adapter
rl:
  reward: null
  group_size: 8
  answer_tokens: 256
  temperature: 1.0
  clip: 0.2
  staleness: 1
  workers: 1
  rollout_prompts: 16
  train_prompts: 1
  timeout: 600.0
visible:
  precision: bf16
  precision_by_name: {}
  spacings: null
  displacements: null
  max_bytes: null
  step_scale: 1.0
pulse:
  precision: bf16
  precision_by_name: {}
topk:
  k: 128
  decay: 0.95
site:
  bucket: null
  lighthouse: null
  island: null
  min_islands: null
  grace: 60.0
  lease: 30.0
  snapshot_every: 500
  host: null
  port: 29511
  store_port: 29512
  timeout: 30.0
wandb:
  project: diloco-sparse
  mode: disabled
  entity: null
  group: null
  tags: []
