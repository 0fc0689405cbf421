"""Islands under the Trainer measure, save and end with one model, and train on their own data."""

import pytest

from tests.support.islands import cluster, noise

pytestmark = pytest.mark.process

EVERY_STEP = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}


@pytest.fixture(params=["bucket", "manager"])
def pair(request, processes, tmp_path):
    """Runs east and west, each with settings of its own."""

    def run(east, west, **common):
        with cluster(2) as made:
            if request.param == "manager":
                common["lighthouse"] = f"127.0.0.1:{made.port}"
            own = {"name": "east"} | east, {"name": "west"} | west
            return processes("site", tmp_path, *(common | options for options in own))

    return run


def model_file(folder):
    return (folder / "model.safetensors").read_bytes()


def test_other_callbacks_see_the_shared_weights_in_any_order(processes, tmp_path):
    sites = {"name": "east", "onlooker": "first"}, {"name": "west", "onlooker": "last"}
    east, west = processes("site", tmp_path, *sites)
    assert east.seen == west.seen
    seen = dict(east.seen)
    assert list(seen) == [2, 5, 6, 7, 12, 14]
    assert seen[2] != seen[5] == seen[6] == seen[7] != seen[12] != seen[14] == east.weights[0]
    saved = (
        tmp_path / name / each for name in ("east", "west") for each in ("checkpoint-5", "asked")
    )
    assert len(set(map(model_file, saved))) == 1


def test_evaluations_within_a_round_are_no_plateau(processes, tmp_path):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    options = {"name": "east", "islands": 1, "patience": 1, "load_best_model_at_end": True}
    (east,) = processes("site", tmp_path, options | EVERY_STEP | plateau)
    evaluated = [row for row in east.state.log_history if "eval_loss" in row]
    assert [(row["step"], row["diloco_round"]) for row in evaluated] == [
        (1, 0), (4, 1), (8, 2), (12, 3), (14, 4),
    ]  # fmt: skip
    assert east.rate == 1e-3
    assert east.state.best_model_checkpoint == "east/checkpoint-14"


def test_all_take_the_best_model_that_any_has_seen_and_train_on(pair):
    """Step 8 is the best, and east evaluates only at steps 6, 12 and 14."""
    best = {"metric_for_best_model": "distance", "greater_is_better": False, "best_step": 8}
    options = (
        EVERY_STEP | best | {"load_best_model_at_end": True, "eval_steps": 4, "save_steps": 12}
    )
    options |= {"onlooker": "first", "again": "same", "normalized": True}
    east, west = pair({"eval_steps": 6}, {}, **options)
    assert east.error is None and east.weights == west.weights and east.buffers == west.buffers
    assert east.buffers[0][-1] == 8  # BatchNorm counts its batches.
    first, second = east.weights
    assert first == next(weights for step, weights in west.seen if step == 8)
    assert second != first and east.round == 8


def test_islands_that_would_judge_by_other_data_are_refused(processes, tmp_path):
    with cluster(2) as made:
        common = EVERY_STEP | {"lighthouse": f"127.0.0.1:{made.port}"}
        sites = common | {"name": "east"}, common | {"name": "west", "held_out": 1}
        for site in processes("site", tmp_path, *sites):
            assert "eval_dataset" in site.error and not site.batches


def test_a_second_trainer_is_refused_and_fp16_sets_the_precision(processes, tmp_path):
    (east,) = processes(
        "site", tmp_path, {"name": "east", "islands": 1, "again": "new", "fp16": True}
    )
    assert len(east.weights) == 1 and "a new callback" in east.error
    assert east.precision == "fp16"


def test_a_fixed_order_is_kept_for_own_data_and_refused_for_the_same(pair, tmp_path):
    stream, in_order = {"order": "stream"}, {"train_sampling_strategy": "sequential"}
    east, west = pair(stream, in_order | {"data": 1})
    assert east.weights == west.weights and east.round == 4
    assert west.batches[:6] == noise(1, 1.0, (24, 64)).view(6, 4, 64).tolist()

    if (tmp_path / "bucket").exists():
        (tmp_path / "bucket").rename(tmp_path / "used")
    assert all("draw the same batches" in site.error for site in pair(stream, in_order))


def test_the_sampler_of_grpo_is_reseeded(processes, tmp_path):
    east, west = processes("site", tmp_path, *({"name": n, "order": "grpo"} for n in ("a", "b")))
    assert east.weights == west.weights and east.batches != west.batches
    assert all(batch[0] == batch[1] != batch[2] == batch[3] for batch in east.batches)
