"""Runs the sites of benchmarks/sharded.py, with a look at their weights after every step."""

import os
import subprocess
import sys

import torch

from benchmarks import sharded

compare = sharded.compare


class Probe(sharded.TrainerCallback):
    """Notes the masters, and the steps after which the forward pass would get other weights."""

    def __init__(self):
        self.masters, self.stale = {}, []

    def on_optimizer_step(self, args, state, control, model, **_):
        masters, used = zip(*sharded.whole_weights(model), strict=True)
        self.masters[state.global_step + 1] = sharded.fingerprint(masters)
        if state.global_step + 1 == 8:
            self.second_round = torch.cat([master.flatten() for master in masters]).numpy()
        if not all(torch.equal(m.to(u.dtype), u) for m, u in zip(masters, used, strict=True)):
            self.stale.append(state.global_step + 1)


class Poison(sharded.TrainerCallback):
    """Makes the gradients NaN in step 6."""

    def on_train_begin(self, args, state, control, model, **_):
        model.model.norm.register_full_backward_hook(
            lambda _, grads, __: (grads[0] * torch.nan,) if state.global_step == 5 else None
        )


class Reader(sharded.TrainerCallback):
    """Notes the weights that it is shown between steps."""

    def __init__(self):
        self.seen = {}

    def on_step_end(self, args, state, control, model, **_):
        used = (used for _, used in sharded.whole_weights(model))
        self.seen[state.global_step] = sharded.fingerprint(used)


class OnFirstRank(Reader):
    """Reads the 16-bit weights, of which each rank has all under ZeRO-2."""

    def on_step_end(self, args, state, control, model, **_):
        self.seen[state.global_step] = sharded.fingerprint(p.detach() for p in model.parameters())

    def on_init_end(self, args, state, control, **_):
        if args.process_index:
            self.on_step_end = sharded.TrainerCallback().on_step_end


def make_universal(folder):
    options = ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
    options += [f"--input_folder={folder}", f"--output_folder={folder}_universal"]
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *options]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(command, env=environment, check=True)


def run(folder, sites):
    for site in sites:
        site["callbacks"] = [globals()[name]() for name in ("Probe", *site.get("callbacks", ()))]
        site["text"] = sharded.Site.text[:70_000]
    results = sharded.run(folder, *(sharded.Site(**site) for site in sites))
    for rank in (rank for ranks in results for rank in ranks):
        for callback in vars(rank).pop("callbacks"):
            vars(rank).update(vars(callback))
        log = vars(rank).pop("state").log_history
        rank.losses = {row["step"]: row["eval_loss"] for row in log if "eval_loss" in row}
        rank.rates = [row["learning_rate"] for row in log if "learning_rate" in row]
    return results
