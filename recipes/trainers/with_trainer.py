"""Hugging Face's Trainer as an island: one callback is all that is added.

diloco-sparse lighthouse 127.0.0.1:29510 --min-islands 2 &
python with_trainer.py 127.0.0.1:29510 east &
python with_trainer.py 127.0.0.1:29510 west
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from diloco_sparse import build_manager
from diloco_sparse.integrations.huggingface import SparseDiLoCoCallback

parser = argparse.ArgumentParser()
parser.add_argument("lighthouse", help="HOST:PORT")
parser.add_argument("name", help="this island's")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--lr", type=float, default=2e-5)
args = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(args.model)("".join(topics.values())).input_ids
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 64, 64)]

manager = build_manager(args.name, args.lighthouse, min_islands=2)
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
    TrainingArguments(f"runs/trainer/{args.name}", max_steps=20, learning_rate=args.lr),
    train_dataset=rows[32:],
    eval_dataset=rows[:32],
    callbacks=[SparseDiLoCoCallback(manager, sync_every=8)],
)
trainer.train()
print(f"held-out loss {trainer.evaluate()['eval_loss']:.6f}")
manager.shutdown()
