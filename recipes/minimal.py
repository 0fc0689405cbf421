"""Two islands learn to predict the next byte. Run: torchrun --nproc-per-node 2 minimal.py"""

from pydoc_data.topics import topics  # Python's language reference, as training text.

import torch
import torch.distributed as dist
from torch import nn

from diloco_sparse import SparseDiLoCo

dist.init_process_group("gloo")  # Each process is one island.
island, islands = dist.get_rank(), dist.get_world_size()
rows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 9, 9)  # 8 bytes, and 1 more.
held_out, shard = rows[:1024], rows[1024:][island::islands]  # Each island has its own data.

torch.manual_seed(0)  # All islands start from the same weights.
model = nn.Sequential(nn.Embedding(256, 64), nn.Flatten(), nn.GELU(), nn.Linear(8 * 64, 256))
inner = torch.optim.AdamW(model.parameters(), lr=1e-3)

log = []  # Gets a RoundReport for each round.
with SparseDiLoCo(dist.group.WORLD, [model], inner, sync_every=8, on_round=log.append) as diloco:
    for batch in shard[torch.randint(len(shard), (150, 64))]:
        inner.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1]).backward()
        inner.step()  # Every eighth step also runs a round.
    diloco.finish()  # Syncs the last 6 steps, so that all islands end with the same weights.

loss = nn.functional.cross_entropy(model(held_out[:, :-1]), held_out[:, -1])
saving = sum(r.dense_bytes for r in log) / sum(r.bytes_sent + r.bytes_received for r in log)
print(f"island {island}: held-out loss {loss:.6f}, {saving:.0f} times fewer bytes than dense")
dist.destroy_process_group()
