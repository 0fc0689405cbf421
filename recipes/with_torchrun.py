"""SparseDiLoCo on a plain process group: each rank is an island, and none may fail.

torchrun --nproc-per-node 2 with_torchrun.py
"""

from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

from diloco_sparse import SparseDiLoCo

CONTEXT = 8


def main() -> None:
    dist.init_process_group("gloo")

    # The model guesses the next byte of Python's language reference.
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out, shard = windows[:1024], windows[1024:][dist.get_rank() :: dist.get_world_size()]
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(256, 32),
        nn.Flatten(),
        nn.Linear(32 * CONTEXT, 512),
        nn.GELU(),
        nn.Linear(512, 256),
    )

    def loss(batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])

    inner = torch.optim.AdamW(model.parameters(), lr=1e-3)

    with SparseDiLoCo(dist.group.WORLD, [model], inner, sync_every=8) as diloco:
        for _ in range(150):
            inner.zero_grad()
            loss(shard[torch.randint(len(shard), (64,))]).backward()
            inner.step()
        diloco.finish()  # Syncs the last 6 steps, so that every rank ends with the same weights.
    print(f"held-out loss {loss(held_out):.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
