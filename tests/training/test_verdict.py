import pytest

from diloco_sparse.training.commands.verdict import verdict
from diloco_sparse.training.config.load import load_config
from diloco_sparse.training.records.comparison import by_compressor
from diloco_sparse.training.records.summary import Arm, Point


def arm(compressor, start, end, seed=0):
    curve = [Point(0, 0, start), Point(8, 10, end)]
    return Arm(
        compressor=compressor,
        compute="fp32",
        curve=curve,
        bytes_moved=10,
        dense_bytes=5000,
        sync_seconds=1,
        digests={},
        seed=seed,
    )


@pytest.mark.parametrize(
    ("start", "dense", "sparse", "settings", "expected"),
    [
        (3.0, 2.8, 2.801, [], "visible holds dense's loss with this seed, on 500x fewer bytes"),
        (3.0, 2.8, 2.82, [], "90.0% of dense's gain. Try visible.step_scale=0.5"),
        (5.5, 1.7, 1.75, ["visible.spacings=8"], "its loss is 2.9% higher. Try the default rule"),
        (5.5, 1.7, 1.75, ["visible.step_scale=0.5"], "Try visible.step_scale=0.25"),
        (5.5, 1.7, 1.75, ["visible.max_bytes=2", "rounds=1"], "Try visible.max_bytes=4"),
        (5.5, 1.7, 1.75, ["visible.max_bytes=2e6"], "Try visible.step_scale=0.5"),
        (5.5, 1.7, 1.75, ["compressor=pulse"], "Try compressor=visible"),
        (3.0, 3.1, 2.9, [], "dense's loss did not improve"),
    ],
)
def test_the_verdict_names_the_gap_and_a_setting_to_try(start, dense, sparse, settings, expected):
    config = load_config(settings)
    arms = arm("dense", start, dense), arm(config.compressor, start, sparse)
    assert expected in verdict(*by_compressor(arms), config)


@pytest.mark.parametrize(
    ("sparse", "expected"),
    [
        ([2.05, 2.15, 2.26], "The seeds tell them apart: its loss differs by +2.54% ± 0.68%"),
        ([2.15, 2.05, 2.26], "do not tell them apart: its loss differs by +2.54% ± 11.85%"),
        ([2.01, 2.09, 2.2], "holds dense's loss over 3 seeds, on 500x fewer bytes. The seeds do"),
    ],
)
def test_the_verdict_says_whether_the_seeds_tell_the_arms_apart(sparse, expected):
    ends = {"dense": [2.0, 2.1, 2.2], "visible": sparse}
    arms = [arm(name, 5, end, seed) for name in ends for seed, end in enumerate(ends[name])]
    assert expected in verdict(*by_compressor(arms), load_config())
