"""One island of the chaos benchmark: a small regression, and a tally that audits the updates.

Each period of inner steps adds `MARK` to a cell of the tally that no other period ever uses, on
any island or in any life. So a cell of the shared tally that grows in two rounds shows an update
that was counted twice, whatever the ledger says.
"""

import hashlib
import json
import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import testbed
import torch
from torch import nn
from torchft.local_sgd import DiLoCo

from diloco_sparse import SparseDiLoCo

STEPS, STEP_SECONDS, SAVE_EVERY = 4, 0.02, 10
CELLS, MARK = 2**14, 0.01
TIMEOUT, MINUTE = 3.0, timedelta(minutes=1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 4))
        self.tally = nn.Parameter(torch.zeros(CELLS))

    def loss(self, x):
        return (self.net(x) - x[:, :4].sin()).square().mean()


def majority(islands):
    return islands // 2 + 1


def main(index, name, host, lighthouse, folder, periods, arm):
    """`periods` counts each island's periods in memory that outlives the process."""
    socket.sethostname(host)  # Stock torchft's heal server advertises the host's name.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, folder = Model(), Path(folder)
    held_out = torch.randn(512, 64)
    torch.seed()
    inner = torch.optim.AdamW(model.net.parameters(), 1e-3)
    outer = torch.optim.SGD(model.net.parameters(), lr=0.7, momentum=0.5, nesterov=True)
    outer.add_param_group({"params": [model.tally], "lr": 1.0, "momentum": 0, "nesterov": False})

    def save():
        return {"model": model.state_dict(), "inner": inner.state_dict()}

    def load(state):
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["inner"])

    manager = testbed.stock_manager(
        name,
        lighthouse,
        host,
        TIMEOUT,
        state_dict=save,
        load_state_dict=load,
        quorum_timeout=MINUTE,
        min_replica_size=majority(len(periods)),
    )
    parts, reports = {"manager": manager}, []
    if arm == "torchft":
        parts["outer"] = outer
    checkpoint = folder / f"{name}.pt"
    saved = torch.load(checkpoint, weights_only=True) if checkpoint.exists() else None
    if saved:
        load(saved)
    if arm == "torchft":
        diloco = DiLoCo(manager, [model], inner, outer, STEPS)
    else:
        options = {"fragment_sync_delay": arm.endswith("+overlap") * 2, "on_round": reports.append}
        parts["diloco"] = diloco = SparseDiLoCo(
            manager,
            [model],
            inner,
            outer,
            STEPS,
            compressor=arm.removesuffix("+overlap"),
            key=bytes(32),
            **options,
        )
    for key, part in parts.items() if saved else ():
        part.load_state_dict(saved[key])

    def log(**fields):
        weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
        fields |= {
            "time": time.time(),
            "round": manager.current_step(),
            "weights": hashlib.sha256(weights).hexdigest()[:16],
            "loss": model.loss(held_out).item(),
        }
        with (folder / f"{name}.jsonl").open("a") as file:
            file.write(json.dumps(fields) + "\n")

    poison, last = folder / f"{name}.nan", folder / "last-round"
    counted = MARK / len(periods) / 2  # Half of the least that an update adds to the mean.
    with diloco:
        while not last.exists() or manager.current_step() < int(last.read_text()):
            before, tally = manager.current_step(), model.tally.detach().clone()
            reports.clear()
            for step in range(STEPS):
                inner.zero_grad()
                model.loss(torch.randn(32, 64)).backward()
                if poison.exists():
                    poison.unlink()
                    model.net[0].weight.grad[0, 0] = torch.nan
                if step == 1:
                    periods[index] += 1
                    model.tally.data[periods[index] * len(periods) + index] += MARK
                time.sleep(STEP_SECONDS)
                inner.step()
            if manager.current_step() == before:
                continue
            healed = next((report.healed for report in reports if report.healed), None)
            # After a heal the two tallies are of different histories, so the donor does the audit.
            audited = manager.current_step() == before + 1 and not healed
            twice = (tally > counted) & (model.tally - tally > counted)
            log(twice=twice.nonzero()[:, 0].tolist() if audited else [], healed=healed)
            if manager.current_step() % SAVE_EVERY == 0:
                state = save() | {key: part.state_dict() for key, part in parts.items()}
                torch.save(state, draft := checkpoint.with_suffix(".draft"))
                draft.replace(checkpoint)
        if arm != "torchft":
            diloco.finish()
    log(final=True, counted=int((model.tally > counted).sum()))
    os._exit(0)
