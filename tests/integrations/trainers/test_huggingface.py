"""Two islands of the real Trainer, and two of TRL's SFTTrainer with LoRA."""

import functools
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from diloco_sparse import MismatchError
from tests.support.islands import cluster, free_port, nesterov
from tests.training.outputs import wandb_rows

pytestmark = pytest.mark.process

NAMES = "east", "west"
GOLDEN = Path(__file__).parent / "golden"


@pytest.fixture(scope="module")
def whole_runs(islands, tmp_path_factory):
    @functools.cache
    def run(lora):
        folder = tmp_path_factory.mktemp("unbroken")
        east, west = islands(folder, lora=lora, eval_on_start=True)
        return SimpleNamespace(folder=folder, lora=lora, east=east, west=west)

    return run


@pytest.fixture(params=["trainer", "trl-lora"])
def unbroken(request, whole_runs):
    return whole_runs(lora=request.param == "trl-lora")


def model_file(folder):
    (path,) = folder.glob("*.safetensors")
    return path.read_bytes()


def resume_from(folder, step):
    return {name: {"resume": str(folder / name / f"checkpoint-{step}")} for name in NAMES}


def test_islands_end_identical_with_the_loss_of_dense(unbroken, islands, tmp_path):
    east, west = unbroken.east, unbroken.west
    only_the_end = {"save_strategy": "no", "eval_steps": 30}
    dense, _ = islands(tmp_path, lora=unbroken.lora, diloco={"compressor": "dense"}, **only_the_end)
    assert east.weights == west.weights != dense.weights
    gain = east.losses[0] - dense.losses[30]
    assert gain > 0.15
    assert east.losses[30] == pytest.approx(dense.losses[30], rel=0.01)
    sent = [sum(report.bytes_sent for report in run.reports) for run in (east, dense)]
    assert 15 * sent[0] < sent[1]
    assert all(("lora_" in name) == unbroken.lora for name in east.synced)


def test_a_round_counts_optimizer_steps_and_the_last_one_is_partial(unbroken):
    rounds = [(report.round, report.contributors) for report in unbroken.east.reports]
    assert rounds == [(number, NAMES) for number in range(1, 9)]
    assert len(unbroken.east.batches) == 60


def test_islands_draw_different_batches(unbroken):
    assert all(batch not in unbroken.west.batches for batch in unbroken.east.batches)


def test_evaluations_and_saved_models_hold_the_shared_weights(unbroken):
    losses = unbroken.east.losses
    assert losses == unbroken.west.losses == unbroken.east.second_losses
    assert list(losses) == [*range(0, 30, 4), 30]
    assert losses[28] != losses[30]
    for saved in (["checkpoint-4", "checkpoint-6"], ["checkpoint-30", "final"]):
        assert len({model_file(unbroken.folder / n / s) for n in NAMES for s in saved}) == 1


def test_a_resumed_run_equals_the_unbroken_one(unbroken, islands, tmp_path):
    for step in [22] if unbroken.lora else [20, 22]:  # A round and an epoch end at step 20.
        east, west = islands(tmp_path, lora=unbroken.lora, **resume_from(unbroken.folder, step))
        assert east.weights == west.weights == unbroken.east.weights
        assert east.batches == unbroken.east.batches[2 * step :]
        assert east.losses == unbroken.east.losses


def test_a_newcomer_resumes_a_checkpoint_without_our_state(whole_runs, islands, tmp_path):
    shutil.copytree(whole_runs(lora=True).folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "west/checkpoint-22/diloco_sparse-0-of-1.pt").unlink()
    options = {"lora": True, "diloco": {"as_newcomer": True}}
    east, west = islands(tmp_path, **options, **resume_from(tmp_path, 22))
    assert west.reports[0].healed == "copy"
    assert east.weights == west.weights


def test_a_bucket_gives_the_same_bits(whole_runs, islands, tmp_path):
    east, west = islands(tmp_path, bucket=True, eval_on_start=True, save_strategy="no")
    assert east.weights == west.weights == whole_runs(lora=False).east.weights


def test_a_stopped_run_goes_on_with_overlap_bf16_and_wandb(islands, tmp_path):
    options = {"max_steps": 14, "bf16": True, "diloco": {"fragment_sync_delay": 2}}
    whole, _ = islands(tmp_path, save_strategy="no", **options)
    options["east"] = {"report_to": "wandb"}
    east, west = islands(tmp_path, stop=6, **options)
    assert east.weights == west.weights != whole.weights
    before = east.reports[0]
    east, west = islands(tmp_path, resume=True, **options)
    assert east.weights == west.weights == whole.weights

    rows = wandb_rows(max(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    assert [row["train/global_step"] for row in rows if "train/loss" in row] == [8, 10, 12, 14]
    assert [row["diloco/round"] for row in rows if "diloco/density" in row] == [2, 3, 4]
    *_, last = (row for row in rows if "by_bytes/eval_a_loss" in row)
    assert last["by_bytes/eval_a_loss"] == east.losses[14]
    moved = sum(report.bytes_sent + report.bytes_received for report in [before, *east.reports])
    assert last["diloco/bytes"] == moved


def test_an_early_stop_keeps_the_best_model_and_a_bad_state_is_refused(islands, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "a_loss"}
    east, west = islands(tmp_path, stop=6, **best)
    assert east.weights == west.weights and len(east.reports) == 2
    assert model_file(tmp_path / "east/final") == model_file(tmp_path / "west/checkpoint-4")

    for path in tmp_path.glob("*/checkpoint-6/diloco_sparse-*.pt"):
        torch.save(torch.load(path) | {"version": 2}, path)
    with pytest.raises(MismatchError, match="has version 2, not 1"):
        islands(tmp_path, resume=True)
    for path in tmp_path.glob("*/checkpoint-6/diloco_sparse-*.pt"):
        path.unlink()
    with pytest.raises(MismatchError, match=r"lacks the state.*as_newcomer=True"):
        islands(tmp_path, resume=True)


def test_a_checkpoint_from_before_the_own_outer_step_goes_on_under_nesterov(processes, tmp_path):
    """The golden file is from step 6, in the middle of round 2, when Nesterov was the default."""
    site = {"name": "east", "rows": 32}
    processes("one_epoch", tmp_path, site | {"save_strategy": "steps", "save_steps": 6})
    checkpoint = tmp_path / "east/checkpoint-6"
    shutil.copy(GOLDEN / "callback-v1.pt", checkpoint / "diloco_sparse-0-of-1.pt")
    site["resume"] = str(checkpoint)
    (given,) = processes("one_epoch", tmp_path, site | {"outer": nesterov})
    assert list(given.rounds) == [2, 3, 4]
    assert processes("one_epoch", tmp_path, site) == [given]


def test_one_epoch_of_uneven_data_counts_in_proportion_until_the_end(processes, tmp_path):
    """The data is in the ratio 5 : 1.5 : 1, and the last site has half the batch of the others."""
    sites = [("a", 80, 2), ("b", 24, 2), ("c", 16, 1)]
    options = ({"name": n, "rows": rows, "batch_size": b, "islands": 3} for n, rows, b in sites)
    a, b, c = processes("one_epoch", tmp_path, *options)
    assert (a.steps, b.steps, c.steps) == (40, 12, 16)
    assert [set(weights) for weights in a.rounds.values()] == 10 * [{"a", "b", "c"}]
    assert a.rounds[1] == pytest.approx({"a": 1, "b": 0.3, "c": 0.2})
    totals = [sum(weights[name] for weights in a.rounds.values()) for name in "abc"]
    assert totals == pytest.approx([10, 3, 2], rel=0.1)
    assert a.weights == b.weights == c.weights


def test_uneven_islands_end_identical(islands, tmp_path):
    """West's first step overflows and is skipped, and it has fewer than east."""
    options = {
        "optim": "adamw_torch",
        "max_grad_norm": 0,
        "train_sampling_strategy": "group_by_length",
    }
    west = {"loss_scale": 3e38, "max_steps": 5}
    east, west = islands(tmp_path, max_steps=10, west=west, **options)
    assert east.weights == west.weights
    assert [report.contributors for report in west.reports] == [NAMES, NAMES, ("east",)]
    assert all(batch not in east.batches for batch in west.batches)


def test_bad_options_are_refused_at_once(processes, tmp_path):
    ((keyword, outer, balance),) = processes("refusals", tmp_path, {})
    assert "compresor" in keyword and "must be a function" in outer and "ends by step" in balance


@pytest.mark.lighthouse
def test_ranks_of_one_model_cannot_pass_for_islands(processes, tiny, tmp_path):
    with cluster(2) as made:
        common = {"lighthouse": f"127.0.0.1:{made.port}", "model": tiny, "port": free_port()}
        ranks = processes("misplaced_ranks", tmp_path, common | {"rank": 0}, common | {"rank": 1})
    for *refusals, taken_port in ranks:
        assert len(refusals) == 3 and "cannot listen" in taken_port
        assert all("world_size=2" in refusal for refusal in refusals)


@pytest.mark.slow
def test_sites_swap_their_numbers_of_ranks_in_a_resume(processes, tiny, tmp_path):
    def run(lone, pair, **options):
        options |= {"lighthouse": "", "bucket": True, "model": tiny, "max_steps": 10}
        home = options | {"name": pair, "port": free_port()}
        ranks = options | {"name": lone}, home | {"rank": 0}, home | {"rank": 1}
        return processes("train", tmp_path, *ranks)

    assert len({rank.weights for rank in run("east", "west")}) == 1
    for later in tmp_path.glob("*/checkpoint-[18]*"):
        shutil.rmtree(later)
    shutil.rmtree(tmp_path / "bucket")
    resumed = run("west", "east", resume=True)
    assert len({rank.weights for rank in resumed}) == 1
    assert {(rank.reports[0].round, rank.reports[0].healed) for rank in resumed} == {(2, None)}


@pytest.mark.lighthouse
def test_islands_of_two_ddp_ranks_end_identical_and_resume(processes, tiny, tmp_path):
    def run(**options):
        with cluster(2) as made:
            options |= {"lighthouse": f"127.0.0.1:{made.port}", "model": tiny, "max_steps": 10}
            homes = [options | {"name": name, "port": free_port()} for name in NAMES]
            ranks = (home | {"rank": rank} for home in homes for rank in (0, 1))
            return processes("train", tmp_path, *ranks)

    whole = run()
    assert len({str(rank.batches) for rank in whole}) == 4
    assert all(rank.losses == whole[0].losses for rank in whole)
    for later in tmp_path.glob("*/checkpoint-[18]*"):
        shutil.rmtree(later)
    assert len({rank.weights for rank in whole + run(resume=True)}) == 1
