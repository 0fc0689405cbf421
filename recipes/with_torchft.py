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

CONTEXT = 8


def show(report: RoundReport) -> None:
    moved = report.bytes_sent + report.bytes_received
    print(f"round {report.round}: {moved:,} bytes, against {report.dense_bytes:,} for dense")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("lighthouse", help="HOST:PORT")
    parser.add_argument("--shard", type=int, required=True, help="which island this is, from 0")
    parser.add_argument("--islands", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()

    # The model guesses the next byte of Python's language reference.
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out, shard = windows[:1024], windows[1024:][args.shard :: args.islands]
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
    # These are the arguments of torchft's DiLoCo. Without `outer`, the library takes its own step.
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.6, nesterov=True)
    majority = args.islands // 2 + 1
    manager = build_manager(f"island-{args.shard}", args.lighthouse, min_islands=majority)

    with SparseDiLoCo(manager, [model], inner, outer, sync_every=8, on_round=show) as diloco:
        # Count rounds, not steps: an island that joins late skips the rounds that it missed.
        while diloco.round < args.rounds:
            inner.zero_grad()
            loss(shard[torch.randint(len(shard), (64,))]).backward()
            inner.step()
        diloco.finish()
    print(f"held-out loss {loss(held_out):.6f}")
    manager.shutdown()


if __name__ == "__main__":
    main()
