# One site of a LoRA run under LLaMA-Factory. Each site has its own name, and describes its own
# data as `chats` in data/dataset_info.json.
#
#   python -m diloco_sparse.integrations.llamafactory llamafactory.yaml diloco_sparse.name=west

diloco_sparse:
  bucket: runs/bucket # Or s3://bucket/run, with key: run.key.
  min_islands: 2
  name: east

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
lora_target: all

dataset: chats
template: smollm2
val_size: 0.05
cutoff_len: 1024

per_device_train_batch_size: 2
num_train_epochs: 1
learning_rate: 2.0e-4
eval_strategy: steps
eval_on_start: true
eval_steps: 40
save_steps: 40

output_dir: runs/llamafactory # A run resumes from the last checkpoint here.
