r"""The whole loop of RL: two sites of TRL's GRPOTrainer meet in a bucket, and vLLM follows them.

python with_grpo.py runs/grpo/bucket east --publish runs/grpo/weights --wandb &
python with_grpo.py runs/grpo/bucket west --publish runs/grpo/weights --wandb &
diloco-sparse follow runs/grpo/weights runs/grpo/served --wait-for 0 --once
VLLM_SERVER_DEV_MODE=1 vllm serve runs/grpo/served --host 127.0.0.1 --port 8000 \
    --weight-transfer-config '{"backend": "diloco_sparse"}' &
diloco-sparse follow runs/grpo/weights runs/grpo/served --vllm 127.0.0.1:8000

Across machines, give two URLs such as s3://bucket/run and s3://bucket/weights, and set
$DILOCO_SPARSE_KEY_FILE: to the run's key at the sites, and to the followers' key at the server.
`diloco-sparse status` reads either URL. Without a wandb login, the charts are kept offline.
"""

import argparse
import re

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from diloco_sparse import Bucket, build_manager
from diloco_sparse.integrations.huggingface import SparseDiLoCoCallback
from diloco_sparse.integrations.wandb import start_run


def digits(completions: list[str], **_: object) -> list[float]:
    """A toy reward: the share of an answer's characters that are digits."""
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


parser = argparse.ArgumentParser()
parser.add_argument("peers", help="a bucket's folder or URL, or a lighthouse's HOST:PORT")
parser.add_argument("name", help="this site's")
parser.add_argument("--publish", help="a folder or a URL for the weights")
parser.add_argument("--wandb", action="store_true", help="chart the reward against bytes")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--lr", type=float, default=1e-6)
args = parser.parse_args()

prompts = Dataset.from_dict({"prompt": [f"After {number} comes" for number in range(1000)]})
data = prompts.train_test_split(16, seed=0)

config = GRPOConfig(
    f"runs/grpo/{args.name}",
    max_steps=24,
    learning_rate=args.lr,
    max_completion_length=4,
    per_device_train_batch_size=32,
    per_device_eval_batch_size=32,
    model_init_kwargs={"dtype": torch.float32},
    bf16=torch.cuda.is_available(),
    eval_strategy="steps",
    eval_steps=8,
    eval_on_start=True,
    logging_steps=4,
    report_to="wandb",
)
if is_lighthouse := re.fullmatch(r"(http://)?[^/]+:\d+", args.peers):
    peers = build_manager(args.name, args.peers, min_islands=2)
else:
    peers = Bucket(args.peers, min_islands=2)
callback = SparseDiLoCoCallback(peers, sync_every=4, name=args.name, publish=args.publish)
with start_run(project="grpo", name=args.name, mode=None if args.wandb else "disabled"):
    splits = {"train_dataset": data["train"], "eval_dataset": data["test"]}
    trainer = GRPOTrainer(args.model, digits, config, callbacks=[callback], **splits)
    trainer.train()
    torch.manual_seed(0)  # The evaluation samples too.
    trainer.evaluate()
print(f"held-out reward {trainer.state.log_history[-1]['eval_reward']:.6f}")
if is_lighthouse:
    peers.shutdown()
