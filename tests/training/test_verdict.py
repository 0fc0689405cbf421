import pytest

from diloco_recipes.config import load_config
from diloco_recipes.records import Arm, Evaluation, Rl
from diloco_recipes.report import by_compressor, verdict


def arm(compressor, start, end, seed=0, metric="held_out_loss", **more):
    curve = [Evaluation(0, 0, **{metric: start}), Evaluation(8, 10, **{metric: end})]
    return Arm(
        compressor=compressor,
        compute="fp32",
        curve=curve,
        bytes_moved=10,
        dense_bytes=5000,
        sync_seconds=1,
        digests={},
        seed=seed,
        **more,
    )


@pytest.mark.parametrize(
    ("pooled", "sparse", "settings", "expected"),
    [
        (2, 2.01, [], "holds pooled's loss with this seed: it ends 0.50% above, on 500x fewer"),
        (2, 1.9, [], "holds pooled's loss with this seed: it ends 5.00% below"),
        (2, 2.03, [], "misses pooled's loss with this seed: it ends 1.50% above"),
        (2, 2.1, ["visible.step_scale=0.5"], "Try visible.step_scale=0.25"),
        (2, 2.1, ["visible.max_bytes=2", "rounds=1"], "Try visible.max_bytes=4"),
        (2, 2.1, ["visible.max_bytes=2e6"], "Try visible.step_scale=0.5"),
        (2, 2.1, ["compressor=pulse"], "Try compressor=visible"),
        (2, 2.1, ["outer.lr=0.7"], "Try a new run without the outer settings"),
        (2, float("nan"), [], "visible has diverged"),
        (2.99, 3, [], "pooled's loss did not improve by 1%, so this says nothing"),
    ],
)
def test_the_verdict_names_the_gap_and_a_setting_to_try(pooled, sparse, settings, expected):
    config = load_config(settings)
    arms = arm("pooled", 3, pooled), arm(config.compressor, 3, sparse)
    assert expected in verdict(*by_compressor(arms, config))


@pytest.mark.parametrize(("end", "word", "prompts"), [(0.9, "holds", 400), (0.7, "misses", 399)])
def test_in_rl_a_higher_reward_is_better(end, word, prompts):
    rl = Rl(train_reward=[], staleness=0, patch_bytes=0, patch_dense_bytes=0, snapshot_bytes=0)
    more = {"metric": "held_out_reward", "rl": rl, "held_out_size": prompts}
    arms = arm("pooled", 0.1, 0.8, **more), arm("visible", 0.1, end, **more)
    text = verdict(*by_compressor(arms, load_config(["grpo"])))
    assert f"visible {word} pooled's reward" in text
    assert ("Only 399 prompts are held out" in text) == (prompts == 399)


@pytest.mark.parametrize(
    ("sparse", "expected"),
    [
        ([2.05, 2.15, 2.26], "The seeds tell them apart: +2.54% ± 0.68%"),
        ([2.15, 2.05, 2.26], "do not tell them apart: +2.54% ± 11.85% (95% interval). Try more"),
        ([2.01, 2.09, 2.2], "holds pooled's loss over 3 seeds"),
    ],
)
def test_the_verdict_says_whether_the_seeds_tell_the_arms_apart(sparse, expected):
    ends = {"pooled": [2.0, 2.1, 2.2], "visible": sparse}
    arms = [arm(name, 5, end, seed) for name in ends for seed, end in enumerate(ends[name])]
    assert expected in verdict(*by_compressor(arms, load_config()))
