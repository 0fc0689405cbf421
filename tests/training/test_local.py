"""`run` and `compare` on this machine."""

import json
import shutil
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from transformers import AutoModelForCausalLM, AutoTokenizer

from diloco_recipes.config import load_config
from diloco_recipes.corpus import Batch, load_corpus
from diloco_recipes.island import build_inner
from diloco_recipes.models import (
    build_model,
    load_model,
    split_model,
    trainable,
    uses_bf16,
)
from diloco_recipes.records import read_records
from diloco_recipes.report import comparison_view
from diloco_recipes.runs import claim_folder
from diloco_sparse import naming
from tests.training.outputs import arms, digest, wandb_records, wandb_rows
from tests.training.runs import train_here


@pytest.mark.process
def test_compare_trains_all_arms_and_reports_what_happened(cli, tiny):
    odd = Path(r"[red]$\x$ ${a}.txt")  # Markup to rich, maths to matplotlib, a key to omegaconf.
    shutil.copy(load_config(tiny).data.train, odd)
    settings = [*tiny, f"data.train={odd}".replace("${", r"\${"), "wandb.mode=auto", "compute=auto"]
    output = cli("compare", *settings).output

    pooled, dense, sparse = arms()
    (start,) = {arm["curve"][0]["held_out_loss"] for arm in arms()}
    ends = [arm["curve"][-1]["held_out_loss"] for arm in arms()]
    assert max(ends) < start - 0.1 and pooled["bytes_moved"] == 0
    above = ends[2] / ends[0] - 1
    assert f"pooled's loss with this seed: it ends {abs(above):.2%}" in output
    assert f"Only {sparse['held_out_size']:,} tokens are held out" in output
    assert [point["step"] for point in sparse["curve"]] == [0, 4, 8, 12, 16]
    model = AutoModelForCausalLM.from_pretrained("runs/test/visible/model")
    assert dense["dense_bytes"] == sparse["dense_bytes"] == 4 * 2 * 4 * model.num_parameters()
    assert dense["bytes_moved"] == pytest.approx(dense["dense_bytes"], rel=0.02)
    assert sparse["bytes_moved"] < dense["bytes_moved"] / 10
    assert f"{sparse['dense_bytes'] / sparse['bytes_moved']:.1f}x" in output
    assert str(odd) in output
    assert "FP32 on the CPU" in output
    assert "wandb sync" in output
    assert "verdict  visible " in output
    assert imread("runs/test/loss.png").std() > 0

    # The exported folder is the model whose loss was reported.
    tokenizer = AutoTokenizer.from_pretrained("runs/test/visible/model")
    batch = Batch.of(load_corpus(load_config(settings).data, tokenizer, for_verdict=True).held_out)
    loss = model(**batch._asdict()).loss.item()
    assert loss == pytest.approx(sparse["curve"][-1]["held_out_loss"], abs=1e-5)
    assert load_config(["runs/test/config.yaml"]) == load_config([*settings, "compute=fp32"])
    assert digest()
    cli("report", "runs/test", "-o", "again.html")
    assert Path("again.html").read_text() == Path("runs/test/report.html").read_text()

    for arm in arms():
        files = sorted(Path("runs/test", arm["compressor"]).glob("islands/*/wandb/off*/*.wandb"))
        assert len(files) == len(arm["digests"])
        run = next(record.run for record in wandb_records(files[0]) if record.HasField("run"))
        assert (run.run_group, run.display_name) == ("test", f"{arm['compressor']}/island-0")
        rows = [row for row in wandb_rows(files[0]) if "by_bytes/held_out_loss" in row]
        logged = [(r["diloco/step"], r["diloco/bytes"], r["by_step/held_out_loss"]) for r in rows]
        assert logged == [tuple(point.values()) for point in arm["curve"]]
    assert rows[-1]["by_step/loss_above_pooled"] == pytest.approx(100 * above)
    logged = {key for row in wandb_rows(files[0]) for key in row}
    view = comparison_view("team", "project")
    plots = [plot for section in view.sections for plot in section.panels]
    assert {name for plot in plots for name in (plot.x, *plot.y)} <= logged
    assert "diloco.value.compressor" in view._to_model().model_dump_json()


@pytest.mark.process
@pytest.mark.slow
def test_on_three_islands_dense_moves_what_a_ring_all_reduce_does(cli, tiny):
    cli("run", *tiny, "islands=3", "rounds=2", "compressor=dense", "outer.optimizer=sgd")
    (dense,) = arms()
    weights = load_model(load_config(tiny).model).num_parameters()
    assert dense["dense_bytes"] == pytest.approx(2 * 2 * (4 / 3) * 4 * weights, rel=1e-4)
    assert dense["bytes_moved"] == pytest.approx(dense["dense_bytes"], rel=0.05)
    assert len(dense["digests"]) == 3
    assert digest()


@pytest.mark.process
def test_without_torchft_a_process_group_gives_the_same_bits(cli, tiny, monkeypatch):
    cli("run", *tiny, "compressor=pulse", "name=first")
    monkeypatch.setitem(sys.modules, "torchft", None)
    cli("run", *tiny, "compressor=pulse")
    assert digest() == digest("runs/first")


@pytest.mark.process
@pytest.mark.slow
def test_uneven_overlapped_weighted_and_sealed(cli, tiny):
    cli("keygen", "run.key")
    settings = ["islands=[fast,slow]", "sync_every=[12,6]", "fragments=3", "fragment_sync_delay=1"]
    settings += ["fragment_update_alpha=0.5", "key_file=run.key", "compute=bf16", "rounds=2"]
    cli("run", *tiny, *settings, "name=equal")
    output = cli("run", *tiny, *settings, "weight=tokens").output
    assert "BF16 autocast" in output
    assert digest() != digest("runs/equal")
    for island, steps in (("fast", 12), ("slow", 6)):
        records = read_records(Path("runs/test/islands", island))
        synced = [r.fragment for r in records.reports if r.contributors]
        assert synced == [0, 1, 2] * 2 + [0, 1]  # The last two send the steps that were left.
        assert [evaluation.step for evaluation in records.evaluations] == [0, steps, 2 * steps]


@pytest.mark.process
@pytest.mark.slow
def test_a_byte_budget_that_is_too_small_can_be_raised_and_then_holds(cli, tiny):
    settings = [*tiny, "visible.step_scale=0.01", "rounds=2"]
    refusal = cli("run", *settings, "visible.max_bytes=10", expect=1).stderr
    assert "max_bytes must be at least" in refusal
    cli("run", *settings, "visible.max_bytes=1e4")
    reports = read_records(Path("runs/test/islands/island-0")).reports
    assert 5_000 < max(report.bytes_sent for report in reports) <= 10_000


def test_one_island_trains_on_chats(tiny, in_process):
    turns = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello!"}]
    Path("chats.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 99)
    train_here([*tiny, "islands=1", "data.train=chats.jsonl", "data.mask_prompts=true"], "run")
    first, *_, last = read_records(Path("run/islands/island-0")).evaluations
    assert last.held_out_loss < first.held_out_loss - 0.2


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]])
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(tiny, lora):
    config = load_config([*tiny, *lora, "inner.optimizer=muon"])
    model = build_model(config)
    names = {parameter: name for name, parameter in model.named_parameters()}
    held = {
        key: {names[parameter] for parameter in optimizer.param_groups[0]["params"]}
        for key, optimizer in build_inner(model, config.inner).items()
    }
    assert held["muon"] == {names[p] for p in trainable(model) if ".h." in names[p] and p.ndim == 2}
    assert held.get("inner", set()) == {names[p] for p in trainable(model)} - held["muon"]


def test_output_is_never_overwritten(cli, tiny):
    def refusal(*arguments: str) -> str:
        return cli(*arguments, expect=2).stderr

    with claim_folder(load_config(tiny), "run") as folder:
        assert "still running" in refusal("run", *tiny)
    assert "was started with seed=0, not 1" in refusal("run", *tiny, "seed=1")
    assert "was started by `run`" in refusal("compare", *tiny)
    (folder / "summary.json").touch()
    assert "holds a finished run" in refusal("run", *tiny)
    (folder / "run.json").unlink()
    assert "is not a run" in refusal("run", *tiny)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model=./nowhere", "model=./nowhere: no such folder"),
        ("data.train=nothing.txt", "data.train=nothing.txt: no such file"),
        ("data.seq_len=65", "the model takes at most 64"),
        ("key_file=no.key", "key_file: no such file"),
        ("compressor=dense", "that is the baseline"),
        ("backup_device=cuda", "this run trains on the CPU"),
        ("publish=s3://bucket/store", "key_file: there is no key"),
        ("publish=file://no/such/host", "publish: "),
        ("lora={rank: 2, targets: [nothing]}", "lora.targets=['nothing']"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(cli, tiny, setting, message):
    (line,) = cli("compare", *tiny, setting, expect=2).stderr.splitlines()
    assert message in line
    assert not Path("runs").exists()


@pytest.mark.parametrize("has_bf16", [True, False])
def test_a_cpu_without_bf16_instructions_computes_in_fp32(monkeypatch, has_bf16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert uses_bf16(load_config(), torch.device("cpu")) == has_bf16


def test_the_given_gpu_is_asked_about_bf16(monkeypatch):
    """The GPUs are stand-ins, of which only the second has BF16."""
    current = [0]

    @contextmanager
    def select(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: current[-1] == 1)
    assert [uses_bf16(load_config(), torch.device("cuda", i)) for i in (0, 1)] == [False, True]


@pytest.mark.parametrize("count", [2, 5, 16])
def test_fragments_hold_each_parameter_once_under_its_own_name(tiny, count):
    model = load_model(load_config(tiny).model)
    parts = [list(fragment.named_parameters()) for fragment in split_model(model, count)]
    assert len(parts) == count
    assert all(parts)
    whole = [(name, id(parameter)) for name, parameter in model.named_parameters()]
    assert [(name, id(parameter)) for part in parts for name, parameter in part] == whole


def test_the_first_fragment_holds_the_buffers_even_if_a_module_replaces_them():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    model.register_buffer("bias", torch.zeros(1))
    first, second = split_model(model, 2)
    model.bias = torch.ones(1)
    assert first.bias is model.bias and not naming.buffers(second)
    assert list(naming.buffers(first).values()) == list(naming.buffers(model).values())


def test_small_slips_get_a_plain_answer(cli):
    Path("runs/one/model").mkdir(parents=True)
    assert "did you mean runs/one/model?" in cli("run", "model=runs/one", expect=2).output
    assert "error: nope: No such file" in cli("patch", "inspect", "nope", expect=1).output
    assert load_config(["streaming.yaml"]) == load_config(["streaming"])
    assert cli("--version").output == f"diloco-sparse {version('diloco-sparse')}\n"
