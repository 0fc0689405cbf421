"""One island of the chaos benchmark: a small regression, and a tally that audits the updates.

Each period of inner steps adds `MARK` to a cell of the tally that no other period ever uses, on
any island or in any life. So a cell of the shared tally that grows in two rounds shows an update
that was counted twice, whatever the ledger says. With fragments, the tally is the last of them.
"""

import hashlib
import json
import os
import socket
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import testbed
import torch
import torch.distributed as dist
from torch import nn
from torchft.local_sgd import DiLoCo

from diloco_sparse import Bucket, MismatchError, SparseDiLoCo, Visible

STEPS, STEP_SECONDS, SAVE_EVERY = 4, 0.02, 10
REFUSED = 3
"""The exit status of an intruder that was refused."""
CELLS, MARK = 2**14, 0.01
TIMEOUT, MINUTE = 3.0, timedelta(minutes=1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 4))
        self.audit = nn.ParameterDict({"tally": torch.zeros(CELLS)})

    def loss(self, x, sign=1):
        return (self.net(x) - sign * x[:, :4].sin()).square().mean()


class Island:
    """The model and its optimizers. An arm is `torchft`, or a compressor with `+` options."""

    def __init__(self, arm, host):
        socket.sethostname(host)  # Stock torchft's heal server advertises the host's name.
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.model, self.held_out = Model(), torch.randn(512, 64)
        torch.seed()
        net, self.tally = self.model.net, self.model.audit["tally"]
        self.inner = torch.optim.AdamW(net.parameters(), 1e-3)
        self.outer = torch.optim.SGD(net.parameters(), lr=0.7, momentum=0.5, nesterov=True)
        plain = {"lr": 1.0, "momentum": 0, "nesterov": False}
        self.outer.add_param_group({"params": [self.tally], **plain})
        self.compressor, *self.options = arm.split("+")
        split = "fragments" in self.options
        self.fragments = [net[0], net[2], self.model.audit] if split else [self.model]
        self.host, self.reports = host, []

    def join(self, name, meeting, islands):
        """`meeting` is the lighthouse's URL, or the store's options."""
        if "bucket" in self.options:
            waits = {"min_islands": majority(islands), "grace": 2, "lease": 1}
            return Bucket("s3://bucket/run", snapshot_every=50, store_options=meeting, **waits)
        return testbed.stock_manager(
            name,
            meeting,
            self.host,
            TIMEOUT,
            state_dict=self.save,
            load_state_dict=self.load,
            quorum_timeout=MINUTE,
            min_replica_size=majority(islands),
        )

    def wrap(self, manager, **changes):
        outer = self.outer if self.compressor == "torchft" or "sgd" in self.options else None
        parts = manager, self.fragments, self.inner, outer, STEPS * len(self.fragments)
        if self.compressor == "torchft":
            return DiLoCo(*parts)
        options = {
            "compressor": self.compressor,
            "key": bytes(32),
            "fragment_sync_delay": 2 if "overlap" in self.options else 0,
            "on_round": self.reports.append,
        }
        return SparseDiLoCo(*parts, **options | changes)

    def save(self):
        return {"model": self.model.state_dict(), "inner": self.inner.state_dict()}

    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.inner.load_state_dict(state["inner"])

    def backward(self, sign=1):
        self.inner.zero_grad()
        self.model.loss(torch.randn(32, 64), sign).backward()


def majority(islands):
    return islands // 2 + 1


def cell(period, index, islands):
    return period * islands + index


def main(index, name, host, meeting, folder, periods, settled, arm):
    """`periods` counts each island's periods, in memory that outlives the process.

    `settled` says up to which a round has taken them, or a fault has spoilt them.
    """
    island, folder = Island(arm, host), Path(folder)
    model, stock = island.model, island.compressor == "torchft"
    manager = island.join(name, meeting, len(periods))
    checkpoint = folder / f"{name}.pt"
    saved = torch.load(checkpoint, weights_only=True) if checkpoint.exists() else None
    if saved:
        island.load(saved)
    diloco, on_bucket = island.wrap(manager, name=name), isinstance(manager, Bucket)
    parts = {} if on_bucket else {"manager": manager}
    parts |= {"outer": island.outer} if stock else {"diloco": diloco}
    current_round = (lambda: diloco.round) if on_bucket else lambda: manager.current_step()
    for key, part in parts.items() if saved else ():
        part.load_state_dict(saved[key])
    shared_weights = nullcontext if stock else diloco.shared_weights

    def shared_tally():
        with shared_weights():
            return island.tally.detach().clone()

    def log(**fields):
        with shared_weights():
            weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
            fields["loss"] = model.loss(island.held_out).item()
        fields |= {
            "time": time.time(),
            "round": current_round(),
            "weights": hashlib.sha256(weights).hexdigest()[:16],
        }
        with (folder / f"{name}.jsonl").open("a") as file:
            file.write(json.dumps(fields) + "\n")

    def struck_by(fault):
        if struck := (order := folder / f"{name}.{fault}").exists():
            order.unlink()
        return struck

    def settle():
        """The cells of the periods since the last call."""
        first, settled[index] = settled[index], periods[index]
        return [cell(period + 1, index, len(periods)) for period in range(first, periods[index])]

    spoilt = settle()  # An earlier process was killed with these.
    last = folder / "last-round"
    counted = MARK / len(periods) / 2  # Half of the least that an update adds to the mean.
    with diloco:
        if on_bucket:
            diloco.catch_up()
        while not last.exists() or current_round() < int(last.read_text()):
            before, tally = current_round(), shared_tally()
            island.reports.clear()
            for step in range(STEPS):
                island.backward()
                if struck_by("NaN"):
                    model.net[0].weight.grad[0, 0] = torch.nan
                if struck_by("garbage"):
                    model.net[0].weight.data *= 1000
                if step == 1:
                    periods[index] += 1
                    island.tally.data[cell(periods[index], index, len(periods))] += MARK
                time.sleep(STEP_SECONDS)
                island.inner.step()
            for report in island.reports:
                if "outlier" in (report.error or "") or "non-finite" in (report.error or ""):
                    spoilt += settle()
                elif name in report.contributors and report.fragment == len(island.fragments) - 1:
                    settle()
            if current_round() == before:
                continue
            healed = next((report.healed for report in island.reports if report.healed), None)
            # After a heal the two tallies are of different histories, so the donor does the audit.
            audited = current_round() == before + 1 and not healed
            twice = (tally > counted) & (shared_tally() - tally > counted)
            log(
                twice=twice.nonzero()[:, 0].tolist() if audited else [],
                healed=healed,
                spoilt=spoilt,
                outlier=any("outlier" in (report.error or "") for report in island.reports),
            )
            spoilt = []
            if current_round() % SAVE_EVERY == 0:
                state = island.save() | {key: part.state_dict() for key, part in parts.items()}
                torch.save(state, draft := checkpoint.with_suffix(".draft"))
                draft.replace(checkpoint)
        if not stock:
            diloco.finish()
    log(final=True, counted=(island.tally > counted).nonzero()[:, 0].tolist())
    os._exit(0)


def intrude(kind, name, host, meeting, islands, arm, variant):
    """An island that must be refused: one from another run, or one with a wrong key or setting."""
    island, changes, saved = Island(arm, host), {}, None
    if kind == "foreign island":  # It has learnt the opposite task, and claims many more rounds.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with island.wrap(dist.new_group(), name=name) as elsewhere:
            while elsewhere.round < 9:
                island.backward(sign=-1)
                island.inner.step()
        saved = elsewhere.state_dict() | {"round": 30_000}
        island.reports.clear()
    else:
        changes = [{"key": bytes(range(32))}, {"compressor": Visible(max_bytes=10**6)}][variant % 2]
    manager = island.join(name, meeting, islands)
    with island.wrap(manager, name=name, **changes) as diloco:
        if saved:
            diloco.load_state_dict(saved)
        try:
            while not any(report.committed for report in island.reports):
                island.backward(sign=-1)
                island.inner.step()
        except MismatchError:
            if not isinstance(manager, Bucket):
                manager.shutdown(wait=False)
            os._exit(REFUSED)
    os._exit(0)
