"""What the forked processes run. Results are plain values, so that they can be sent back."""

import contextlib
import copy
import hashlib
import io
import runpy
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import accelerate
import lightning
import torch
import torch.distributed as dist
import wandb
from datasets import Dataset
from peft import LoraConfig
from tokenizers import ByteLevelBPETokenizer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import (
    AutoTokenizer,
    EarlyStoppingCallback,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from trl import SFTConfig, SFTTrainer
from trl.trainer.utils import RepeatSampler

from diloco_sparse import Bucket, DiLoCoError, SparseDiLoCo, build_manager
from diloco_sparse.integrations.huggingface import SparseDiLoCoCallback
from tests.integrations.trainers import titan
from tests.integrations.trainers.launch import join
from tests.support.islands import alone, flat, loss_on, mlp, nesterov, noise

TEXT = "".join(topics.values())[:60_000]


def make_model():
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], vocab_size=320, special_tokens=["<eos>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<eos>").save_pretrained(".")
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=320,
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.1,
        initializer_range=0.05,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    LlamaForCausalLM(config).save_pretrained(".")


def fingerprint(tensors):
    return hashlib.sha256(flat(tensors).numpy().tobytes()).hexdigest()


class Stop(TrainerCallback):
    """Stops the run after a step, as early stopping would."""

    def __init__(self, stop):
        self.stop = stop

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.stop


def train(
    lighthouse,
    name,
    model,
    *,
    lora=False,
    resume=None,
    stop=None,
    loss_scale=None,
    diloco=None,
    rank=None,
    port=None,
    bucket=False,
    url="bucket",
    **settings,
):
    """30 steps of two batches: seven rounds of four steps, and two steps left over."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(TEXT).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32).tolist()]
    held_out = Dataset.from_list(rows[:16])
    settings = {
        "output_dir": name,
        "max_steps": 30,
        "learning_rate": 2e-3 if lora else 2e-4,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 32,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "logging_steps": 2,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    } | settings
    group = None
    if rank is not None:
        _store = join(lighthouse, rank, 2, port)
        # West's group takes no CPU tensors, as one of NCCL's does not.
        group = dist.new_group(backend="cuda:gloo") if name == "west" else dist.group.WORLD
    peers, reports = {"min_islands": 2, "island_group": group}, []
    manager = Bucket(url, **peers) if bucket else build_manager(name, lighthouse, **peers)
    options = {"sync_every": 4, "name": name, "on_round": reports.append}
    callback = SparseDiLoCoCallback(manager, **options | (diloco or {}))
    parts = {
        "model": LlamaForCausalLM.from_pretrained(model),
        "train_dataset": Dataset.from_list(rows[32:192]),  # An epoch has 20 steps.
        "eval_dataset": {"a": held_out, "b": held_out},
        "callbacks": [callback, Stop(stop)],
    }
    set_seed(0)
    if lora:
        adapters = LoraConfig(r=48, lora_alpha=48, lora_dropout=0.1, target_modules="all-linear")
        trainer = SFTTrainer(args=SFTConfig(**settings), peft_config=adapters, **parts)
    else:
        trainer = Trainer(args=TrainingArguments(**settings), **parts)
    if loss_scale:  # Accelerate makes a scaler only on an accelerator.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", loss_scale, backoff_factor=1e-30)

    batches = []

    def record(module, _, inputs):
        if module.training:
            batches.append(inputs["input_ids"].tolist())

    trainer.model.register_forward_pre_hook(record, with_kwargs=True)
    trainer.train(resume)
    trainer.save_model(f"{trainer.args.output_dir}/final")
    trainer.accelerator.wait_for_everyone()
    if not bucket:
        manager.shutdown()
    wandb.teardown()
    log = trainer.state.log_history
    return SimpleNamespace(
        weights=fingerprint(trainer.model.parameters()),
        reports=reports,
        batches=batches,
        losses={row["step"]: row["eval_a_loss"] for row in log if "eval_a_loss" in row},
        second_losses={row["step"]: row["eval_b_loss"] for row in log if "eval_b_loss" in row},
        synced=list(callback.diloco.state_dict().get("anchor", ())),
    )


class Regression(torch.nn.Module):
    def __init__(self, normalized=False):
        super().__init__()
        self.net = mlp(width=8)
        if normalized:
            self.net.append(torch.nn.BatchNorm1d(4))

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": (logits - labels).square().mean(), "logits": logits}


def one_epoch(name, rows, batch_size=2, islands=1, resume=None, outer=None, **settings):
    """An epoch over data of the island's own. The files in golden/ were saved by this function."""
    data = [{"x": x, "labels": x[:4].sin()} for x in noise(rows, 1.0, (rows, 64))]
    delay = {"fragment_sync_delay": 0} if resume else {}
    args = TrainingArguments(
        name,
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        learning_rate=1e-2,
        use_cpu=True,
        disable_tqdm=True,
        **{"save_strategy": "no"} | settings,
    )
    rounds = {}

    def note(report):
        updates = callback.diloco._shared.replay_log[-1].updates
        rounds[report.round] = {name: weight for name, weight, _ in updates}

    manager = Bucket("bucket", min_islands=islands) if islands > 1 else alone()
    options = {"sync_every": 4, "name": name, "on_round": note, "outer_optimizer": outer}
    callback = SparseDiLoCoCallback(manager, **options, **delay)
    trainer = Trainer(Regression(), args, train_dataset=data, callbacks=[callback])
    steps = trainer.train(resume).global_step
    weights = fingerprint(trainer.model.parameters())
    return SimpleNamespace(weights=weights, rounds=rounds, steps=steps)


class Onlooker(TrainerCallback):
    """Asks for evaluations and saves in the middle of rounds, and notes the weights it sees."""

    def __init__(self):
        self.seen = []

    def look(self, args, state, control, model, **_):
        self.seen.append((state.global_step, fingerprint(model.parameters())))

    on_evaluate = on_save = on_epoch_end = on_train_end = look

    def on_step_end(self, args, state, control, **_):
        control.should_evaluate |= state.global_step == 2
        control.should_save |= state.global_step == 5
        if state.global_step == 7:
            self.trainer.evaluate()
            self.trainer.save_model(f"{args.output_dir}/asked")


class Reader(TrainerCallback):
    """Uses the model after each step, in one way after another, and notes the output."""

    def __init__(self):
        self.outputs = []

    def on_train_begin(self, args, state, control, model, **_):
        self.kept = model.state_dict()

    def on_step_end(self, args, state, control, model, **_):
        if not state.is_world_process_zero:
            return
        other, x = Regression(), noise(0, 1.0, (1, 64))
        match state.global_step % 7:
            case 0:
                other = model
            case 1:
                other = copy.deepcopy(model)
            case 2:
                other.load_state_dict(model.state_dict())
            case 3:
                other.load_state_dict(self.kept)
            case 4:
                torch.save(model.state_dict(), file := io.BytesIO())
                other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            case 5:
                with torch.no_grad():
                    torch._foreach_copy_(list(other.parameters()), list(model.parameters()))
            case 6:
                if args.world_size == 1:
                    self.trainer.evaluate()
                other = model
        with torch.inference_mode():
            self.outputs.append(str(other.net(x).tolist()))


class Bystander(TrainerCallback):
    """Leaves the model alone, and notes the steps after which its weights were written to."""

    def __init__(self):
        self.swapped, self.version = [], None

    def on_optimizer_step(self, args, state, control, model, **_):
        self.version = next(model.parameters())._version

    def on_step_end(self, args, state, control, **_):
        torch.ones(2).sum()

    def on_step_begin(self, args, state, control, model, **_):
        if self.version not in (None, next(model.parameters())._version):
            self.swapped.append(state.global_step)


class Clipper(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        for parameter in model.parameters():
            parameter.data.clamp_(-0.01, 0.01)


class Host(TrainerCallback):
    """Lets a latecomer in after two rounds, and stops training when that has left."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 8:
            Path("come").touch()
        control.should_training_stop |= Path("left").exists()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Keyed(torch.utils.data.Dataset):
    """Beyond its length it raises a KeyError, as a table's `loc` does."""

    def __init__(self, rows):
        self.rows = dict(enumerate(rows))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def site(
    name,
    *,
    islands=2,
    lighthouse=None,
    data=0,
    held_out=0,
    order=None,
    onlooker=None,
    patience=None,
    best_step=None,
    again=None,
    normalized=False,
    other=None,
    late=False,
    rank=None,
    port=None,
    **settings,
):
    """14 steps in rounds of four, and epochs of six. `data` and `held_out` seed the rows."""

    def rows(seed):
        return [{"x": x, "labels": x[:4].sin()} for x in noise(seed, 1.0, (24, 64))]

    def distance(_):
        return {"distance": abs(trainer.state.global_step - best_step)}

    def build():
        return Trainer(
            Regression(normalized),
            TrainingArguments(name, use_cpu=True, disable_tqdm=True, **defaults | settings),
            train_dataset=Stream(rows(data)) if order == "stream" else rows(data),
            eval_dataset=Keyed(rows(held_out)),
            compute_metrics=best_step and distance,
            callbacks=callbacks,
        )

    defaults = {"max_steps": 14, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
    while late and not Path("come").exists():
        time.sleep(0.01)
    options = {"min_islands": islands}
    if rank is not None:
        _store = join(lighthouse, rank, 2, port)
        options["island_group"] = dist.group.WORLD
    peers = (
        build_manager(name, lighthouse, **options) if lighthouse else Bucket("bucket", **options)
    )
    callback, watching = (
        SparseDiLoCoCallback(peers, sync_every=4, name=name, max_wait=60),
        Onlooker(),
    )
    callbacks = {"first": [watching, callback], "last": [callback, watching]}.get(
        onlooker, [callback]
    )
    callbacks += [EarlyStoppingCallback(patience)] if patience else []
    callbacks += [other := globals()[other]()] if other else []
    trainer = build()
    for each in callbacks:
        each.trainer = trainer
    if order == "grpo":
        trainer._get_train_sampler = lambda dataset: RepeatSampler(dataset, 2, 2, seed=0)
    result = SimpleNamespace(weights=[], buffers=[], batches=[], error=None, seen=watching.seen)
    trainer.model.net.register_forward_pre_hook(lambda _, x: result.batches.append(x[0].tolist()))
    try:
        for each in {None: [trainer], "same": [trainer] * 2, "new": [trainer, build()]}[again]:
            each.train()
            result.weights.append(fingerprint(each.model.parameters()))
            result.buffers.append([buffer.tolist() for buffer in each.model.buffers()])
    except (DiLoCoError, ValueError) as error:
        result.error = str(error)
    if lighthouse:
        peers.shutdown()
    if late:
        Path("left").touch()
    result.outputs, result.swapped = (
        getattr(other, "outputs", None),
        getattr(other, "swapped", None),
    )
    result.state, result.round = trainer.state, callback.diloco.round
    result.rate = trainer.optimizer.param_groups[0]["lr"]
    result.precision = callback.diloco.settings["compressor_settings"]["precision"]
    return result


def refusals():
    found = []
    outer = nesterov(mlp().parameters())
    for options in ({"compresor": "dense"}, {"outer_optimizer": outer}, {"balance_steps": True}):
        try:
            SparseDiLoCoCallback(alone(), sync_every=4, **options)
        except (TypeError, ValueError) as error:
            found.append(str(error))
    return found


def misplaced_ranks(lighthouse, model, rank, port):
    """Each of two ranks that train one model is given what suits an island of one."""
    _store = join(lighthouse, rank, 2, port)
    manager, found = build_manager(f"rank-{rank}", lighthouse, min_islands=2), []
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 4

    def trainer(peers):
        callbacks = [SparseDiLoCoCallback(peers, sync_every=4)]
        settings = TrainingArguments("out", max_steps=1, use_cpu=True, save_strategy="no")
        llama = LlamaForCausalLM.from_pretrained(model)
        Trainer(llama, settings, train_dataset=rows, callbacks=callbacks).train()

    def sharded(peers):
        net = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
        SparseDiLoCo(peers, [net], nesterov(net.parameters()), nesterov(net.parameters()), 4)

    for build, peers in ((trainer, dist.new_group()), (trainer, manager), (sharded, manager)):
        try:
            build(peers)
        except ValueError as error:
            found.append(str(error))
    manager.shutdown()
    try:  # Only the first rank listens, and both must hear of its trouble.
        build_manager(
            "a", lighthouse, min_islands=2, island_group=dist.group.WORLD, store_port=port
        )
    except ValueError as error:
        found.append(str(error))
    dist.barrier()
    return found


def script(path, arguments):
    sys.argv = [path, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()


def loop(framework):
    """Ten steps of two batches each, under a framework or none. Returns the rounds and weights."""
    model, seeds = mlp(), range(20)
    inner = torch.optim.AdamW(model.parameters())

    def wrap(optimizer):
        return SparseDiLoCo(alone(), [model], optimizer, nesterov(model.parameters()), 3)

    class Module(lightning.LightningModule):
        def training_step(self, seed):
            return loss_on(model, seed)

        def configure_optimizers(self):
            return inner

        def on_train_start(self):
            self.diloco = wrap(self.optimizers()).__enter__()

        def on_train_end(self):
            self.diloco.finish()

    if framework == "lightning":
        module = Module()
        module.net = model
        lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, barebones=True).fit(
            module, seeds
        )
        diloco = module.diloco
    elif framework == "accelerate":
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
        model, inner = accelerator.prepare(model, inner)
        with wrap(inner) as diloco:
            for seed in seeds:
                with accelerator.accumulate(model):
                    accelerator.backward(loss_on(model, seed))
                    inner.step()
                    inner.zero_grad()
    else:
        with wrap(inner) as diloco:
            for seed in seeds:
                (loss_on(model, seed) / 2).backward()
                if seed % 2:
                    inner.step()
                    inner.zero_grad()
    return diloco.round, fingerprint(model.parameters())


def torchtitan(**options):
    result = titan.train(**options)
    result.weights = fingerprint(result.weights)
    return result
