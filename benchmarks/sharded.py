"""Two Trainer sites under ZeRO-3 and FSDP2, each killed once, against two plain sites.

    python -m benchmarks.sharded distilbert/distilgpt2

Ranks are CPU processes on Gloo. DeepSpeed and FSDP2 are the real ones, but Accelerate starts them
only on a GPU, so `pass_for_a_gpu` says that there is one.
"""

import argparse
import hashlib
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, chdir
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

# Where `make test-all` installs DeepSpeed. Beside Accelerate, every Trainer would import it.
sys.path.append(str(Path(sys.prefix, "deepspeed")))
os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch._inductor.compile_fx  # DeepSpeed needs it, and it would take each rank seconds.
import torch.distributed as dist
import transformers
from accelerate.state import DistributedType, PartialState
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from diloco_sparse import Bucket, shards
from diloco_sparse.integrations.huggingface import SparseDiLoCoCallback


@dataclass
class Site:
    name: str
    model: str
    text: str = "".join(topics.values())
    sharding: str | None = None
    """zero1, zero2, zero3 or fsdp2."""
    ranks: int = 1
    lora: bool = False
    dtype: torch.dtype = torch.float32
    sites: int = 2
    """How many meet in the bucket. With 0, the Trainer has no callback."""
    killed_at: int | None = None
    resume: str | bool | None = None
    arguments: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    """More of DeepSpeed's config, or of FSDP's."""
    diloco: dict = field(default_factory=dict)
    callbacks: list = field(default_factory=list)


class Kill(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def pass_for_a_gpu():
    """Have Accelerate take a CPU for a GPU with BF16, and Gloo for its backend."""
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    PartialState.wait_for_everyone = lambda _: dist.barrier()
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would bypass Gloo.


def whole_weights(model):
    """Each parameter's FP32 master, and what the forward pass gets on this rank."""
    shards.reshard([model])
    for parameter in model.parameters():
        master = (
            deepspeed.utils.safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
        )
        with deepspeed.zero.GatheredParameters(parameter):
            used = shards.whole(parameter).clone()
        yield used if master is None else master, used


def fingerprint(tensors):
    return hashlib.sha256(b"".join(t.float().numpy().tobytes() for t in tensors)).hexdigest()


def split(site):
    """The rows to train on, and every 32nd, which is held out."""
    tokens = AutoTokenizer.from_pretrained(site.model)(site.text, verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, 32, 32)
    return rows[torch.arange(len(rows)) % 32 > 0], rows[::32]


def held_out_loss(folder, site):
    """The loss of a saved model in FP32. A Trainer's own figure depends on its precision."""
    model, (_, rows) = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        split(site),
    )
    with torch.no_grad():
        return float(torch.stack([model(row, labels=row).loss for row in rows.split(1)]).mean())


def train(site):
    """One rank. A step has 8 rows of 32 tokens, in two batches."""
    settings = {
        "max_steps": 14,
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "per_device_train_batch_size": 4 // site.ranks,
        "per_device_eval_batch_size": 32 // site.ranks,
        "gradient_accumulation_steps": 2,
        "save_strategy": "no",
        "bf16": True,
        "disable_tqdm": True,
    } | site.arguments
    if site.sharding == "fsdp2":
        settings |= {"fsdp": True, "fsdp_config": site.config}
    elif site.sharding:
        automatic = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
        config = dict.fromkeys([*automatic, "gradient_clipping"], "auto")
        config |= {"bf16": {"enabled": "auto"}} | site.config
        config["zero_optimization"] = {
            "stage": int(site.sharding[-1]),
            "reduce_bucket_size": 10**6,
            "stage3_param_persistence_threshold": 1000,
            "stage3_gather_16bit_weights_on_model_save": True,
        } | config.get("zero_optimization", {})
        settings["deepspeed"] = config
    else:
        settings["use_cpu"] = True
    if site.sharding:
        pass_for_a_gpu()
    args = TrainingArguments(site.name, **settings)

    trained_on, held_out = split(site)
    model = AutoModelForCausalLM.from_pretrained(site.model, dtype=site.dtype)
    set_seed(0)
    if site.lora:
        model = get_peft_model(model, LoraConfig(r=5, target_modules="all-linear"))
    reports, group = [], None if site.sharding else dist.group.WORLD  # Shards show their ranks.
    callback = SparseDiLoCoCallback(
        Bucket("bucket", min_islands=site.sites or 1, lease=5, island_group=group),
        **{"sync_every": 4, "name": site.name, "on_round": reports.append, "max_wait": 120}
        | site.diloco,
    )
    trainer = Trainer(
        model,
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in trained_on],
        eval_dataset=[{"input_ids": row, "labels": row} for row in held_out[:32]],
        callbacks=[Kill(site.killed_at), *site.callbacks],
    )
    if site.sites:
        trainer.add_callback(callback)  # It then misses on_init_end, as under axolotl.
    trainer.train(site.resume)
    trainer.save_model(f"{site.name}/final")
    return SimpleNamespace(
        weights=fingerprint(master for master, _ in whole_weights(trainer.model)),
        loss=trainer.evaluate()["eval_loss"],
        resumed=bool(site.resume),
        state=trainer.state,
        reports=reports,
        callbacks=site.callbacks,
    )


def _rank(site, rank, port):
    log = os.open(f"{site.name}-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    torch.set_num_threads(1)  # After a fork, the loader's threads would race to make torch's pool.
    if site.sharding or site.ranks > 1:
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(site.ranks)))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    result = train(site)
    Path(f"{site.name}-{rank}.result").write_bytes(pickle.dumps(result))
    if dist.is_initialized():
        dist.barrier()


def run(folder, *sites):
    """Fork all ranks, and return their results by site. A site that is killed resumes."""
    running = {}

    def start(site):
        # A socket that is bound and does not listen keeps its port free for the first rank.
        holder = held.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        for rank in range(site.ranks):
            process = multiprocessing.get_context("fork").Process(
                None, _rank, args=(site, rank, port)
            )
            process.start()
            running[process.sentinel] = process, site, rank

    with chdir(folder), ExitStack() as held:
        try:
            for site in sites:
                start(site)
            while running:
                process, site, rank = running.pop(wait(running)[0])
                process.join()
                if process.exitcode == -signal.SIGKILL and site.killed_at:
                    for other, *_ in [each for each in running.values() if each[1] is site]:
                        other.kill()
                        running.pop(other.sentinel)[0].join()
                    start(replace(site, killed_at=None, resume=True))
                elif process.exitcode:
                    raise RuntimeError(Path(f"{site.name}-{rank}.log").read_text()[-6000:])
        finally:
            for process, *_ in running.values():
                process.kill()
        files = ([Path(f"{s.name}-{rank}.result") for rank in range(s.ranks)] for s in sites)
        return [[pickle.loads(path.read_bytes()) for path in ranks] for ranks in files]


def compare(folder, model, steps, rate, bf16=True, seed=42, control=False):
    """Each arm's results by site, and the held-out loss of each arm and of the start."""
    arguments = {"max_steps": steps, "learning_rate": rate, "bf16": bf16, "seed": seed}
    east, west = (Site(name, model, arguments=arguments) for name in ("east", "west"))
    every = steps // 4 | 1  # So checkpoints fall within rounds.
    saving = arguments | {"save_strategy": "steps", "save_steps": every, "save_total_limit": 1}
    arms = {
        "plain": (east, west),
        # The bucket is a round ahead of east's last checkpoint, and not of west's.
        "sharded": (
            replace(east, arguments=saving, sharding="zero3", ranks=2, killed_at=every + 5),
            replace(west, arguments=saving, sharding="fsdp2", killed_at=2 * every + 1),
        ),
    }
    if control:
        alone = replace(west, sites=0)
        arms = {"plain": [alone], "sharded": [replace(alone, sharding="zero3", ranks=2)]}
    results = {}
    for arm, sites in arms.items():
        Path(folder, arm).mkdir()
        results[arm] = run(Path(folder, arm), *sites)
    models = {"start": model} | {arm: Path(folder, arm, "west", "final") for arm in arms}
    return results, {label: held_out_loss(path, west) for label, path in models.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--fp32", action="store_true", help="compute in FP32, not in BF16")
    parser.add_argument(
        "--seed", type=int, default=42, help="of the batches' order and the dropout"
    )
    parser.add_argument("--control", action="store_true", help="one Trainer, with no callback")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        results, losses = compare(
            folder,
            options.model,
            options.steps,
            options.lr,
            not options.fp32,
            options.seed,
            options.control,
        )
    for label, loss in losses.items():
        print(f"{label}: held-out loss {loss:.4f}, {loss / losses['plain'] - 1:+.2%} from plain")
    for arm, sites in results.items():
        equal = len({rank.weights for ranks in sites for rank in ranks}) == 1
        print(f"{arm}: equal weights {equal}, resumed {[ranks[0].resumed for ranks in sites]}")
