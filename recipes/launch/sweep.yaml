# A wandb sweep over `diloco-sparse run`:
#
#   wandb sweep recipes/launch/sweep.yaml && wandb agent ENTITY/PROJECT/SWEEP
method: grid
metric: {name: by_step/held_out_loss, goal: minimize}
parameters:
  inner.lr: {values: [1.0e-5, 3.0e-5]}
  compressor: {values: [dense, visible]}
  keep_checkpoint: {value: false}
command: [diloco-sparse, run, "${args_no_hyphens}"]
