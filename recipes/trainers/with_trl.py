"""TRL's SFTTrainer with LoRA as an island. Only the adapters are synced.

diloco-sparse lighthouse 127.0.0.1:29510 --min-islands 2 &
python with_trl.py 127.0.0.1:29510 east &
python with_trl.py 127.0.0.1:29510 west
"""

import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from diloco_sparse import build_manager
from diloco_sparse.integrations.huggingface import SparseDiLoCoCallback

parser = argparse.ArgumentParser()
parser.add_argument("lighthouse", help="HOST:PORT")
parser.add_argument("name", help="this island's")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--lr", type=float, default=2e-4)
args = parser.parse_args()

paragraphs = [text for text in "".join(topics.values()).split("\n\n") if len(text) > 200]
data = Dataset.from_dict({"text": paragraphs}).train_test_split(32, seed=0)

manager = build_manager(args.name, args.lighthouse, min_islands=2)
set_seed(0)  # Adapters start at random. With one seed, no island has to take another's.
settings = {"max_steps": 20, "max_length": 64, "learning_rate": args.lr}
trainer = SFTTrainer(
    args.model,
    SFTConfig(f"runs/trl/{args.name}", bf16=torch.cuda.is_available(), **settings),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    callbacks=[SparseDiLoCoCallback(manager, sync_every=8)],
)
trainer.train()
print(f"held-out loss {trainer.evaluate()['eval_loss']:.6f}")
manager.shutdown()
