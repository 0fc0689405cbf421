"""Islands under the Trainer measure, save and end with one model, and train on their own data."""

import pytest

from tests.support.islands import cluster, free_port, noise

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


def by_round(outputs):
    """For each step, the first step after which the model gave the same output."""
    return [outputs.index(output) + 1 for output in outputs]


ROUNDS = [1, 1, 1, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 14]


def test_any_use_of_the_model_after_a_step_finds_the_shared_weights(processes, tmp_path):
    east, west = processes("site", tmp_path, *({"name": n, "other": "Reader"} for n in "ab"))
    assert east.outputs == west.outputs and by_round(east.outputs) == ROUNDS

    (quiet := tmp_path / "quiet").mkdir()
    sites = {"name": "a", "other": "Bystander", "logging_steps": 1, "save_steps": 5}, {"name": "b"}
    undisturbed, _ = processes("site", quiet, *sites)
    assert undisturbed.weights == east.weights
    assert undisturbed.swapped == [5, 10]  # Only for the checkpoints.


def test_one_rank_of_two_may_use_the_model_alone(processes, tmp_path):
    island = {"name": "east", "islands": 1, "other": "Reader", "port": free_port()}
    first, second = processes("site", tmp_path, island | {"rank": 0}, island | {"rank": 1})
    assert by_round(first.outputs) == ROUNDS and first.weights == second.weights


def test_a_change_to_the_shared_weights_is_refused(processes, tmp_path):
    with pytest.raises(RuntimeError, match=r"changed the model between steps.*on_optimizer_step"):
        processes("site", tmp_path, {"name": "east", "islands": 1, "other": "Clipper"})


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
    assert east.buffers[0][-1] == 6  # BatchNorm counts batches, but not those of an overlap.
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
    for site in pair(stream, in_order):
        assert "draw the same batches" in site.error and site.round == 1


@pytest.mark.lighthouse
def test_every_rank_of_twins_is_refused(processes, tmp_path):
    with cluster(2) as made:
        common = {"lighthouse": f"127.0.0.1:{made.port}", "train_sampling_strategy": "sequential"}
        homes = [common | {"name": name, "port": free_port()} for name in "ab"]
        ranks = processes("site", tmp_path, *(h | {"rank": r} for h in homes for r in (0, 1)))
    assert all("draw the same batches" in rank.error and rank.round == 1 for rank in ranks)


@pytest.mark.lighthouse
def test_a_twin_that_comes_later_is_the_one_that_leaves(processes, tmp_path):
    with cluster(1, join_timeout=1) as made:
        common = {"lighthouse": f"127.0.0.1:{made.port}", "islands": 1, "order": "stream"}
        common |= {"max_steps": 10_000, "save_strategy": "no"}
        sites = {"name": "west", "other": "Host"}, {"name": "east", "late": True}
        first, later = processes("site", tmp_path, *(common | site for site in sites))
    assert first.error is None and "'east' and 'west' draw the same batches" in later.error


def test_the_sampler_of_grpo_is_reseeded(processes, tmp_path):
    east, west = processes("site", tmp_path, *({"name": n, "order": "grpo"} for n in ("a", "b")))
    assert east.weights == west.weights and east.batches != west.batches
    assert all(batch[0] == batch[1] != batch[2] == batch[3] for batch in east.batches)
