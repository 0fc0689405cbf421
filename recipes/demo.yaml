# What `compare` runs when it is given no settings. It takes a few minutes on two CPU cores:
#
#   diloco-sparse compare demo
#
# The data is Python's language reference, and the rate is the best for pooled training on it.
model: EleutherAI/pythia-14m
rounds: 12
eval_every: 4
inner:
  lr: 5e-5
  warmup_rounds: 1
  schedule: cosine
