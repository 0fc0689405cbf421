"""SparseDiLoCo on a plain process group: each rank is an island, and none may fail.

torchrun --nproc-per-node 2 with_torchrun.py
"""

from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

from diloco_sparse import SparseDiLoCo

dist.init_process_group("gloo")

# The model guesses the next byte of Python's language reference.
rows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 9, 9)  # 8 bytes, and 1 more.
held_out, shard = rows[:1024], rows[1024:][dist.get_rank() :: dist.get_world_size()]
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(256, 64), nn.Flatten(), nn.GELU(), nn.Linear(8 * 64, 256))
inner = torch.optim.AdamW(model.parameters(), lr=1e-3)

with SparseDiLoCo(dist.group.WORLD, [model], inner, sync_every=8) as diloco:
    for batch in shard[torch.randint(len(shard), (150, 64))]:
        inner.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1]).backward()
        inner.step()
    diloco.finish()  # Syncs the last 6 steps, so that every rank ends with the same weights.
loss = nn.functional.cross_entropy(model(held_out[:, :-1]), held_out[:, -1])
print(f"held-out loss {loss:.6f}")
dist.destroy_process_group()
