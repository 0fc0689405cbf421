# Pre-training from random weights, with SmolLM2-135M's architecture and tokenizer:
#
#   diloco-sparse run pretrain data.train=corpus/*.parquet
model: HuggingFaceTB/SmolLM2-135M
from_scratch: true
rounds: 300
sync_every: 30
eval_every: 10
data:
  train: ???
  seq_len: 1024
  batch_size: 8
  accumulate: 4
  held_out_sequences: 256
inner:
  lr: 1e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
  warmup_rounds: 15
  schedule: cosine
