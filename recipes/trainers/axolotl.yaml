# One site of a LoRA run under axolotl. Each site has its own name and its own chats.jsonl.
#
#   axolotl train axolotl.yaml

plugins: [diloco_sparse.integrations.axolotl.SparseDiLoCoPlugin]
diloco_sparse:
  bucket: runs/bucket # Or s3://bucket/run, with key: run.key.
  min_islands: 2
  name: east

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true

datasets: [{ path: chats.jsonl, type: chat_template }]
val_set_size: 0.05
seed: 42 # Without one, axolotl draws the held-out rows at random.
sequence_len: 1024

micro_batch_size: 2
gradient_accumulation_steps: 1
num_epochs: 1
learning_rate: 2.0e-4
eval_steps: 40
save_steps: 40

output_dir: runs/axolotl
auto_resume_from_checkpoints: true
