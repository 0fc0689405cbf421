"""Trains one task in one way.

An arm is `pooled`, or a compressor under the own outer step, where `default` stands for `visible`.
`topk16` sets `k`, and `dense:0.7,0.9` takes an outer SGD with that rate and Nesterov momentum.
`+bucket` and `+delay` change the transport, and the other flags are explained where they are read.
"""

import copy
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.loss import report
from benchmarks.loss.tasks import losses
from diloco_sparse import Bucket, SparseDiLoCo, TopK, Visible, rule
from diloco_sparse.ranks import gloo_group

ABLATIONS = {
    "unflattened": ("DAMPING", 1e9),
    "unweighted": ("row_weights", lambda loudness, _: torch.ones_like(loudness)),
}


def record(options, run):
    """Make one run, in a process of its own, and store it. A failure holds up no other run."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        result = measure(*run, options.models, options.device)
    except Exception:
        traceback.print_exc()
        return False
    print(report.append(options.results, *run, result | {"device": options.device}), flush=True)
    return True


def measure(task, arm, folder, device):
    """The held-out loss on each text, and for islands how many times fewer bytes they moved."""
    model, data, held_out = task.load(folder)
    model, data, saving = model.to(device), data.to(device), None
    sizes = task.sizes or [1] * task.islands
    data = [
        rows[: round(len(rows) * size / max(sizes))] for rows, size in zip(data, sizes, strict=True)
    ]
    if arm == "pooled":
        train(task, model, inner_optimizers(task, model), _pooled(data))
    else:
        saving = _train_islands(task, arm, model, data)
    with torch.no_grad():
        loss = {
            text: torch.cat([_losses(model, part) for part in rows.to(device).split(32)])
            .mean()
            .item()
            for text, rows in held_out.items()
        }
    return {"loss": {text: round(value, 4) for text, value in loss.items()}, "saving": saving}


def inner_optimizers(task, model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if task.optimizer == "sgd":
        return [torch.optim.SGD(trained, task.lr, momentum=0.9, weight_decay=task.decay)]
    settings, others = {"lr": task.lr, "weight_decay": task.decay}, []
    if task.optimizer == "muon":
        embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        hidden = {p: None for p in trained if p.ndim == 2 and p not in embeddings}
        others = [torch.optim.Muon(list(hidden), adjust_lr_fn="match_rms_adamw", **settings)]
        trained = [parameter for parameter in trained if parameter not in hidden]
    return [torch.optim.AdamW(trained, fused=True, **settings), *others]


def train(task, model, optimizers, batches):
    for step, batch in enumerate(batches):
        model.zero_grad()
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=task.bf16):
            loss = _losses(model, batch).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = task.lr * task.rate(step, len(batches))
            optimizer.step()


def _losses(model, rows):
    return losses(model(rows[:, :-1], use_cache=False).logits, rows)


def _pooled(data):
    """Each step takes its even share of every island's sequences."""
    steps = max(map(len, data))
    rows = [each.flatten(0, 1) for each in data]
    return [
        torch.cat([each[len(each) * i // steps : len(each) * (i + 1) // steps] for each in rows])
        for i in range(steps)
    ]


def _train_islands(task, arm, model, data):
    name, *flags = arm.split("+")
    name, _, outer = name.partition(":")
    compressor = TopK(int(name[4:])) if name.startswith("topk") else name
    if name in ("default", "visible"):
        compressor = Visible(step_scale=0.5 if "finer" in flags else 2 if "coarser" in flags else 1)
    models, store = [model, *(copy.deepcopy(model) for _ in data[1:])], dist.HashStore()

    def island(index):
        own, batches, reports = models[index], data[index], []
        inner, options = inner_optimizers(task, own), {}
        if outer:
            lr, momentum = map(float, outer.split(","))
            sgd = torch.optim.SGD(own.parameters(), lr, momentum, nesterov=momentum > 0)
            options["outer_optimizer"] = sgd
        if delay := 2 * ("delay" in flags) + ("short" in flags):
            options["fragment_sync_delay"] = delay
        if "dropping" in flags:  # As in torchft, the steps of an overlap are lost.
            options["max_staleness"] = 0
        if "repeating" in flags:  # As under the commands: equal steps, and a weight for the size.
            options["weight"] = len(batches)
            batches = batches[torch.arange(task.steps) % len(batches)]
        peers = Bucket(folder, min_islands=task.islands, grace=600)
        if "bucket" not in flags:
            peers = gloo_group(store, index, task.islands, timedelta(minutes=10), "127.0.0.1")
        with SparseDiLoCo(
            peers,
            [own],
            inner,
            sync_every=task.sync_every,
            backup_device=batches.device,
            compressor=compressor,
            name=f"island{index}",
            on_round=reports.append,
            **options,
        ) as diloco:
            diloco.plan(len(batches))
            train(task, own, inner, batches)
            diloco.finish()
        return reports

    with ExitStack() as stack, ThreadPoolExecutor(task.islands) as pool:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for flag in ABLATIONS.keys() & flags:
            stack.enter_context(mock.patch.object(rule, *ABLATIONS[flag]))
        reports = [each for own in pool.map(island, range(task.islands)) for each in own]
    moved = sum(each.bytes_sent + each.bytes_received for each in reports)
    return round(sum(each.dense_bytes for each in reports) / max(moved, 1), 1)
