"""An Accelerate loop as an island, with gradient accumulation.

diloco-sparse lighthouse 127.0.0.1:29510 --min-islands 2 &
python with_accelerate.py 127.0.0.1:29510 --shard 0 &
python with_accelerate.py 127.0.0.1:29510 --shard 1
"""

import argparse
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from diloco_sparse import SparseDiLoCo, build_manager

parser = argparse.ArgumentParser()
parser.add_argument("lighthouse", help="HOST:PORT")
parser.add_argument("--shard", type=int, required=True, choices=(0, 1))
args = parser.parse_args()

# The model guesses the next byte of Python's language reference.
rows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 9, 9)  # 8 bytes, and 1 more.
held_out, shard = rows[:1024], rows[1024:][args.shard :: 2]
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(256, 32), nn.Flatten(), nn.Linear(8 * 32, 256))

accelerator = Accelerator(gradient_accumulation_steps=2)
inner, loader = torch.optim.AdamW(model.parameters(), lr=3e-3), DataLoader(shard, 64, shuffle=True)
model, inner, loader = accelerator.prepare(model, inner, loader)
manager = build_manager(f"island-{args.shard}", args.lighthouse, min_islands=2)

with SparseDiLoCo(manager, [model], inner, sync_every=8) as diloco:
    diloco.plan((len(loader) + 1) // 2)  # Shards of any size then end together.
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1]))
            inner.step()
            inner.zero_grad()
    diloco.finish()
held_out = held_out.to(accelerator.device)
loss = nn.functional.cross_entropy(model(held_out[:, :-1]), held_out[:, -1])
print(f"held-out loss {loss:.6f}")
manager.shutdown()
