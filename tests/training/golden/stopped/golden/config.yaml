name: golden
model: ./model
islands: 1
rounds: 2
sync_every: 100
compressor: visible
weight: equal
fragments: 1
fragment_sync_delay: 0
fragment_update_alpha: 0.0
seed: 0
device: cpu
compute: fp32
eval_every: 1
checkpoint_every: 50
max_wait: 3600.0
key_file: null
data:
  train: text.txt
  held_out: null
  held_out_sequences: 2
  seq_len: 4
  batch_size: 1
  mask_prompts: false
inner:
  lr: 0.01
  weight_decay: 0.0
  clip: 1.0
  warmup_rounds: 0
  schedule: constant
outer:
  lr: null
  momentum: null
visible:
  precision: bf16
  precision_by_name: {}
  spacings: 2.0
  displacements: 12.0
pulse:
  precision: bf16
  precision_by_name: {}
topk:
  k: 128
  decay: 0.95
site:
  lighthouse: null
  island: null
  min_islands: null
  host: null
  port: 29511
  store_port: 29512
  timeout: 30.0
wandb:
  project: diloco-sparse
  mode: disabled
