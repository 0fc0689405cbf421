"""`export`, `fork`, `trim` and `status` on the bucket of a loop of one's own."""

import copy
import re
import shutil
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.optim import lr_scheduler
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.flaky_s3 import FlakyS3
from diloco_sparse import Bucket, MismatchError, Publisher, SparseDiLoCo, StoreError, Visible
from diloco_sparse.history import History
from diloco_sparse.store import ObjectStore
from tests.support.faults import train_all
from tests.support.islands import Pushed, Site, flat, mlp, nesterov, same_bits, slower, together
from tests.training.outputs import wait_for

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def sites():
    """Makes sites that wait for one another, each with the checkpoint that it is `saved` as."""

    def make(url, names="ab", saved=None, every=500, **options):
        made = []
        for name in names:
            bucket = Bucket(url, min_islands=len(names), lease=1, snapshot_every=every)
            own = {"key": "none", "max_wait": 60} | copy.deepcopy(options)
            made.append(site := Site(bucket, ord(name), name=name, **own))
            stack.callback(site.diloco.__exit__, RuntimeError)
            for part, state in zip(parts(site), (saved or {}).get(name, ()), strict=False):
                part.load_state_dict(copy.deepcopy(state))
        return made

    with ExitStack() as stack:
        yield make


def parts(site):
    return site.model, site.inner, site.diloco


def checkpoints(sites):
    return {s.diloco.name: copy.deepcopy([part.state_dict() for part in parts(s)]) for s in sites}


def run(sites, rounds):
    """Train to a round and leave. Returns the shared weights after each round."""

    def train(site):
        weights = {}
        site.diloco.catch_up()
        while site.diloco.round < rounds:
            weights[site.diloco.round] = site.train(1).saved("anchor")
        site.finish().diloco.__exit__(None)
        return weights

    return together(*(lambda site=site: train(site) for site in sites))[0]


def exported(cli, url, *options):
    cli("export", url, "-o", "out", *options)
    tensors = load_file("out/model.safetensors")
    shutil.rmtree("out")
    return flat(tensors[name] for name in sorted(tensors, key=lambda n: (n[0], "bias" in n)))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fragments": 3, "outer": nesterov, "fragment_sync_delay": 1},
        {"outer": torch.optim.AdamW, "compressor": "topk"},
        {"compressor": Visible(precision_by_name={"0.*": "fp32"}, max_bytes=9000)},
    ],
)
def test_any_round_is_exported_with_its_bits(cli, sites, options):
    weights = run(sites("run", **options), 4)
    for round in (1, 3, 4):
        assert same_bits(exported(cli, "run", f"--round={round}"), weights[round])
    assert "round-2" in cli("export", "run", "--round=2").output and Path("round-2").is_dir()


def test_the_first_snapshot_of_a_bf16_model_is_smaller_than_its_checkpoint(cli):
    start = torch.randn(512, 511, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    site = Pushed(Bucket("run", min_islands=1), start, name="a").push(torch.eye(512, 511) / 7)
    site.diloco.__exit__(None)
    assert sum(map(len, contents("run/snapshots").values())) < 2 * start.numel()
    assert same_bits(exported(cli, "run"), site.anchor.flatten())


def test_changed_buffers_are_exported_and_frozen_weights_are_not(cli, sites):
    model = mlp().append(torch.nn.BatchNorm1d(4))
    model[0].requires_grad_(False)
    run(made := sites("run", model=model), 2)
    cli("export", "run")
    trained = {k: v for k, v in made[0].model.state_dict().items() if not k.startswith("0.")}
    torch.testing.assert_close(load_file("round-2/model.safetensors"), trained, rtol=0, atol=0)
    saved = checkpoints(made)
    cli("fork", "run", "new", "--round=1")
    run(made := sites("new", saved=saved, model=model), 2)
    assert made[0].model[-1].num_batches_tracked == 6


def test_a_round_that_is_gone_is_refused_with_those_that_are_there(cli, sites):
    made = sites("run", every=3)
    for _ in range(8):  # A snapshot that is still on its way would put off the next.
        together(*(site.finish for site in train_all(made, 3)))
    for command in (["export", "run"], ["fork", "run", "new"]):
        for round in (-1, 0, 3, 9):
            assert "rounds 4 to 8" in cli(*command, f"--round={round}", expect=2).stderr
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_a_fork_rolls_back_removes_a_site_and_changes_the_key(cli, sites):
    for name in ("old.key", "new.key"):
        cli("keygen", name)
    weights = run(old := sites("run", "abc", key="old.key"), 6)
    before = contents("run")
    cli("fork", "run", "new", "--round", "3", "--key", "old.key", "--new-key", "new.key")
    assert "round    3\n" in cli("status", "new", "--key", "new.key").output
    assert same_bits(exported(cli, "new", "--key=new.key"), weights[3])

    run(new := sites("new", saved=checkpoints(old), key="new.key"), 5)
    assert [(r.round, r.contributors) for r in new[0].reports] == [(n, ("a", "b")) for n in (4, 5)]
    assert same_bits(exported(cli, "new", "--key=new.key"), *(site.weights() for site in new))
    assert contents("run") == before and new[0].diloco.run_id != old[0].diloco.run_id
    assert "wrong key" in cli("export", "new", "--key=old.key", expect=1).stderr
    with pytest.raises(MismatchError, match="wrong key"):
        sites("new", "c", checkpoints(old), key="old.key")[0].train(1)
    with pytest.raises(MismatchError, match="has trained in run"):
        sites("run", "a", checkpoints(new), key="old.key")[0].train(1)
    key_ids = {data[: 8 + data[6]][-22:-18] for data in contents("new").values() if data}
    assert len(key_ids) == 1 and key_ids.isdisjoint(
        d[: 8 + d[6]][-22:-18] for d in before.values() if d
    )


@pytest.mark.parametrize("options", [{}, {"outer": nesterov, "fragment_sync_delay": 1}])
def test_no_checkpoint_leaves_a_trace_in_a_fork(cli, sites, options):
    """Before any round, before the fork's, at it, after it with steps unsent, and finished."""
    old, saved = sites("run", **options), [None]
    for steps in (2, 2, 5, 5):
        saved.append(checkpoints(train_all(old, steps)))
    run(old, 6)
    ends = []
    for number, states in enumerate([*saved, checkpoints(old), "of the last fork"]):
        cli("fork", "run", f"new-{number}", "--round=3")
        states = checkpoints(old) if isinstance(states, str) else states
        ends.append(run(old := sites(f"new-{number}", saved=states, **options), 5)[5])
    assert same_bits(*ends)


def test_a_finished_loop_goes_on_and_its_later_checkpoint_resumes_as_usual(cli, sites):
    run(old := sites("run", "a"), 4)
    for url in ("new", "unbroken"):
        cli("fork", "run", url, "--round=2")
    (first,) = new = sites("new", "a", checkpoints(old))
    while first.diloco.round < 3:
        first.train(1)
    saved = checkpoints([first.train(1)])
    first.diloco.__exit__(RuntimeError)
    (second,) = sites("new", "a", saved)
    second.steps = new[0].steps
    (unbroken,) = sites("unbroken", "a", checkpoints(old))
    assert same_bits(second.train(2).weights(), unbroken.train(6).weights())


def chained(optimizer):
    both = lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 20)
    return lr_scheduler.SequentialLR(optimizer, both, [5])


@pytest.mark.parametrize(
    "schedule",
    [
        chained,
        lambda o: lr_scheduler.ExponentialLR(o, 0.9),
        lambda o: lr_scheduler.LambdaLR(o, lambda n: 1 - n / 18),
    ],
)
def test_a_schedule_goes_back_to_the_fork(cli, sites, schedule):
    def rates(site, scheduler, steps):
        return [(site.train(1), scheduler.step(), scheduler.get_last_lr())[2] for _ in range(steps)]

    (old,) = sites("run", "a")
    before = rates(old, scheduler := schedule(old.inner), 18)
    old.finish()
    cli("fork", "run", "new", "--round=1")
    (new,) = sites("new", "a")
    resumed = schedule(new.inner)
    for part, saved in zip((*parts(new), resumed), (*parts(old), scheduler), strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    assert rates(new, resumed, 15) == before[3:]


def test_a_fork_changes_the_settings_that_it_is_asked_to(cli, sites):
    weights = run(old := sites("run"), 3)
    cli("fork", "run", "new", "--round=2", "compressor=dense", "outer.momentum=0.5")
    with pytest.raises(MismatchError, match="compressor"):
        sites("new", "a")[0].train(1)
    new = run(sites("new", saved=checkpoints(old), compressor="dense", outer=slower), 4)
    assert same_bits(new[2], weights[2]) and same_bits(exported(cli, "new"), new[4])
    cli("fork", "run", "finer", "visible.step_scale=0.5", "balance_steps=true")
    run(sites("finer", compressor=Visible(step_scale=0.5), balance_steps=True), 4)
    assert "to the sites" in cli("fork", "run", "other", "inner.lr=1", expect=2).stderr


def test_a_fork_keeps_the_settings_that_it_is_not_asked_to_change(cli, sites):
    def outer(lr):
        return lambda parameters: torch.optim.SGD(parameters, lr, momentum=0.5)

    rule = Visible(precision_by_name={"0.*": "fp32"})
    run(sites("run", compressor=rule, outer=outer(0.5)), 2)
    cli("fork", "run", "new", "visible.step_scale=0.5", "outer.lr=0.25")
    assert 3 in run(sites("new", compressor=replace(rule, step_scale=0.5), outer=outer(0.25)), 3)


def test_a_fork_needs_a_store_of_weights_of_its_own(cli, sites):
    def published(url, store):
        (site,) = sites(url, "a")
        site.diloco.publish_to(Publisher(store))
        return site.train(6).finish()

    published("run", "store")
    cli("fork", "run", "new", "--round=1")
    before = contents("store")
    with pytest.raises(MismatchError, match="belongs to another run"):
        published("new", "store")
    assert contents("store") == before


def test_a_fork_that_fails_leaves_no_run_and_can_be_repeated(cli, sites, monkeypatch):
    weights, upload = run(old := sites("run"), 2), ObjectStore.upload
    for doomed in ("settings", "files", "snapshots", "latest"):

        def fail(store, path, data, doomed=doomed):
            if path.startswith(doomed):
                raise StoreError("the link broke")
            upload(store, path, data)

        with monkeypatch.context() as patch:
            patch.setattr(ObjectStore, "upload", fail)
            assert "link broke" in cli("fork", "run", "new", "--round=1", expect=1).stderr
        assert "holds no run" in cli("status", "new", expect=2).stderr
        if doomed == "settings":
            with pytest.raises(MismatchError, match="a fork has not ended"):
                sites("new", "a", checkpoints(old))[0].train(1)
    cli("fork", "run", "new", "--round=1")
    assert same_bits(exported(cli, "new"), weights[1]) and len(contents("new/snapshots")) == 2
    before = contents(".")
    for taken in ("new", "run", "."):
        assert "is not empty" in cli("fork", "run", taken, expect=2).stderr
    assert contents(".") == before


def test_a_run_is_forked_to_a_cloud_only_with_a_key(cli, sites, monkeypatch):
    weights = run(sites("run"), 2)
    cli("keygen", "new.key")
    with FlakyS3() as server:
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        assert "there is no key" in cli("fork", "run", "s3://bucket/new", expect=2).stderr
        cli("fork", "run", "s3://bucket/new", "--new-key=new.key")
        assert same_bits(exported(cli, "s3://bucket/new", "--key=new.key"), weights[2])


def test_only_a_finished_run_is_trimmed_and_only_after_asking(cli, sites):
    made = train_all(sites("run", compressor="dense"), 9)
    assert "has not finished" in cli("trim", "run", "--yes", expect=2).stderr
    weights, before = run(made, 4), contents("run")
    assert "with rounds 1 to 4. Delete all but the last?" in cli("trim", "run", expect=1).output
    assert contents("run") == before
    assert "with round 4" in cli("trim", "run", "--yes").output
    assert sum(map(len, contents("run").values())) < 1.3 * 4 * len(weights[4])
    assert same_bits(exported(cli, "run"), weights[4])
    assert "finished" in cli("status", "run").output
    further = run(sites("run", saved=checkpoints(made), compressor="dense"), 5)
    assert same_bits(exported(cli, "run"), further[5])


def test_a_run_that_goes_on_during_the_question_is_not_trimmed(cli, sites, monkeypatch):
    run(made := sites("run"), 3)
    saved = checkpoints(made)
    monkeypatch.setattr("typer.confirm", lambda *_, **__: train_all(sites("run", saved=saved), 4))
    assert "has not finished" in cli("trim", "run", expect=2).stderr
    assert "rounds 1 to 4" in cli("status", "run").output


def test_status_shows_a_site_that_hangs_before_its_first_step(cli, sites):
    sites("run", "a")[0].diloco.catch_up()
    wait_for(lambda: re.search(r"a +no step for", cli("status", "run").output), 20)


def test_status_says_who_is_waited_for(cli, sites):
    a, b = made = sites("run")
    for site in made:
        site.diloco.plan(30)
    train_all(made, 7)
    a.manager.note(held_out=1.25)
    waits = threading.Thread(target=lambda: a.train(2))
    waits.start()
    wait_for(lambda: re.search(r"b +no step for", cli("status", "run").output))
    status = cli("status", "run").output
    b.train(2)
    waits.join()
    assert "round    2 of 10" in status and "left     about" in status
    assert re.search(r"waiting  for 'b' since [\d :-]+ UTC, 0:00:\d\d ago", status)
    assert re.search(r"a +waiting +2 .* 1\.2500 +0\.\d{4}", status)
    assert re.search(r"bucket   [\d.]+ kB, with rounds 1 to 2", status)


@pytest.mark.parametrize(("name", "round"), [("bucket-v2", 3), ("bucket-v3", 4)])
def test_a_bucket_of_an_earlier_release_is_forked(cli, name, round):
    Path("run.key").write_text(bytes(range(32)).hex())
    cli("fork", str(GOLDEN / name), "new", f"--round={round}", "--key=run.key")
    cli("export", str(GOLDEN / name), f"--round={round}", "--key=run.key", "-o", "old")
    (weights,) = load_file("old/model.safetensors").values()
    options = {"key": "run.key", "compressor": "dense" if name == "bucket-v3" else "visible"}
    start = torch.zeros_like(weights)
    outer = {"outer": None} if name != "bucket-v3" else {}
    reader = Bucket(GOLDEN / name, read_only=True, until=round)
    for bucket in reader, Bucket("new", min_islands=1):
        site = Pushed(bucket, start, name="rome", **outer, **options)
        site.diloco.catch_up()
        assert site.diloco.round == round and same_bits(site.anchor, weights)
    assert not same_bits(site.push(start + 0.01).anchor, weights)
    site.diloco.__exit__(RuntimeError)


def groups(parameters):
    return torch.optim.SGD([{"params": [each]} for each in parameters], 0.5, momentum=0.5)


def test_a_run_that_the_commands_cannot_read_is_forked_by_its_own_program(sites):
    weights = run(old := sites("run", outer=groups), 3)
    run(sites("other", outer=groups), 2)
    readers = [
        Site(Bucket(url, read_only=True, until=2), 0, name="r", outer=groups).diloco
        for url in ("other", "run")
    ]
    with pytest.raises(ValueError, match="no reader of one rank for the run"):
        History("run").fork(readers[0], "new", None)
    History("run").fork(readers[1], "new", None)
    new = run(sites("new", saved=checkpoints(old), outer=groups), 3)
    assert same_bits(new[2], weights[2]) and not same_bits(new[3], weights[2])


def test_a_model_is_exported_with_its_config_only_if_it_is_whole(cli):
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    for url, dtype in ("whole", torch.bfloat16), ("frozen", torch.float32):
        model = LlamaForCausalLM(config).to(dtype)
        model.lm_head.requires_grad_(url == "whole")
        inner = torch.optim.SGD(model.parameters(), 1.0)
        with SparseDiLoCo(Bucket(url, min_islands=1), [model], inner, None, 1, name="a"):
            model(tokens := torch.arange(8)[None], labels=tokens).loss.backward()
            inner.step()
        kind = cli("export", url, "-o", f"{url}-model").output.splitlines()[-1].split()[0]
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        saved = {k: v.to(dtype) for k, v in load_file(f"{url}-model/model.safetensors").items()}
        torch.testing.assert_close(saved, trained, rtol=0, atol=0)
        has_config = Path(f"{url}-model/config.json").exists()
        assert (kind, has_config) == (("model", True) if url == "whole" else ("tensors", False))


def test_no_code_from_a_models_folder_reaches_the_bucket():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=1, auto_map={}, **sizes)
    LlamaForCausalLM(config).save_pretrained("model")
    Path("model/train.py").write_text("TOKEN = 'secret'")
    model = LlamaForCausalLM.from_pretrained("model")
    inner = torch.optim.SGD(model.parameters(), 1.0)
    with SparseDiLoCo(Bucket("run", min_islands=1), [model], inner, None, 1, name="a"):
        inner.step()
    assert History("run").files().keys() == {"config.json", "generation_config.json"}


def test_a_run_that_cannot_be_read_is_refused_with_the_cause(cli, sites):
    run(sites("grouped", outer=groups), 1)
    run(sites("run"), 3)
    next(Path("run/updates").glob("000000000001-*")).unlink()
    for url, cause in [
        (GOLDEN / "bucket-v2-topk", "no copy of the weights"),
        (GOLDEN / "bucket-v1-fsdp", "built as its sites were"),
        ("grouped", "outer optimizer's grouping"),
        ("run", "is missing"),
    ]:
        status = 2 if isinstance(url, Path) else 1
        assert cause in cli("export", str(url), "-o", "out", expect=status).stderr
    assert not Path("out").exists()
