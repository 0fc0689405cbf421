"""TRL's GRPOTrainer as an island. It samples from its own weights, so it needs no patches.

diloco-sparse lighthouse 127.0.0.1:29510 --min-islands 2 &
python with_grpo.py 127.0.0.1:29510 east &
python with_grpo.py 127.0.0.1:29510 west
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from diloco_sparse import build_manager
from diloco_sparse.integrations.huggingface import SparseDiLoCoCallback


def digits(completions: list[str], **_: object) -> list[float]:
    """A toy reward: the share of an answer's characters that are digits."""
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


parser = argparse.ArgumentParser()
parser.add_argument("lighthouse", help="HOST:PORT")
parser.add_argument("name", help="this island's")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--lr", type=float, default=1e-6)
args = parser.parse_args()

prompts = Dataset.from_dict({"prompt": [f"After {number} comes" for number in range(1000)]})
data = prompts.train_test_split(16, seed=0)

manager = build_manager(args.name, args.lighthouse, min_islands=2)
settings = {"max_steps": 24, "max_completion_length": 4, "learning_rate": args.lr}
batches = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 32}
precision = {"model_init_kwargs": {"dtype": torch.float32}, "bf16": torch.cuda.is_available()}
trainer = GRPOTrainer(
    args.model,
    digits,
    GRPOConfig(f"runs/grpo/{args.name}", **settings, **batches, **precision),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    callbacks=[SparseDiLoCoCallback(manager, sync_every=4)],
)
trainer.train()
torch.manual_seed(0)  # The evaluation samples too.
trainer.evaluate()
print(f"held-out reward {trainer.state.log_history[-1]['eval_reward']:.6f}")
manager.shutdown()
