"""SparseDiLoCo in a loop of your own, with torchft: islands may stop, restart and catch up.

diloco-sparse lighthouse 127.0.0.1:29510 --min-islands 2 &
python with_torchft.py 127.0.0.1:29510 --shard 0 &
python with_torchft.py 127.0.0.1:29510 --shard 1
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn

from diloco_sparse import RoundReport, SparseDiLoCo, build_manager


def show(report: RoundReport) -> None:
    moved = report.bytes_sent + report.bytes_received
    print(f"round {report.round}: {moved:,} bytes, against {report.dense_bytes:,} for dense")


parser = argparse.ArgumentParser()
parser.add_argument("lighthouse", help="HOST:PORT")
parser.add_argument("--shard", type=int, required=True, help="which island this is, from 0")
parser.add_argument("--islands", type=int, default=2)
parser.add_argument("--rounds", type=int, default=20)
args = parser.parse_args()

# The model guesses the next byte of Python's language reference.
rows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 9, 9)  # 8 bytes, and 1 more.
held_out, shard = rows[:1024], rows[1024:][args.shard :: args.islands]
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(256, 64), nn.Flatten(), nn.GELU(), nn.Linear(8 * 64, 256))
inner = torch.optim.AdamW(model.parameters(), lr=1e-3)
# These are the arguments of torchft's DiLoCo. Without `outer`, the library takes its own step.
outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.6, nesterov=True)
majority = args.islands // 2 + 1
manager = build_manager(f"island-{args.shard}", args.lighthouse, min_islands=majority)

with SparseDiLoCo(manager, [model], inner, outer, sync_every=8, on_round=show) as diloco:
    # Count rounds, not steps: an island that joins late skips the rounds that it missed.
    while diloco.round < args.rounds:
        batch = shard[torch.randint(len(shard), (64,))]
        inner.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1]).backward()
        inner.step()
    diloco.finish()
loss = nn.functional.cross_entropy(model(held_out[:, :-1]), held_out[:, -1])
print(f"held-out loss {loss:.6f}")
manager.shutdown()
