"""The results of short runs, pinned. A change that is not meant to alter results must keep them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from diloco_sparse import Visible
from tests.support import pinned_runs
from tests.support.islands import FIXED, RELEASED, exit_codes, in_group
from tests.support.pinned_runs import RANK_RUNS, build_model, combined, train

PINNED = json.loads((Path(__file__).parents[1] / "golden/digests.json").read_text())
RUNS = {
    **{name: {"compressor": rule} for name, rule in RELEASED.items()},
    **{f"{name}, 5 islands": {"compressor": rule, "islands": 5} for name, rule in RELEASED.items()},
    "budget": {"compressor": replace(FIXED, max_bytes=2500)},
    "budget, 5 islands": {"compressor": replace(FIXED, max_bytes=22_000), "islands": 5},
    "adaptive": {"compressor": Visible(), "steps": 101},
    "adaptive, budget, 5 islands": {"compressor": Visible(max_bytes=22_000), "islands": 5},
    "overlap": {"fragment_sync_delay": 1, "fragment_update_alpha": 0.5},
    "overlap, fragments, 4 islands": {"fragment_sync_delay": 1, "split": True, "islands": 4},
    "fp16 precision": {"compressor": Visible("fp16", {"*1.a": "fp8"}, 4, 6)},
    "bf16 parameters": {"dtype": torch.bfloat16},
    "unfused outer step": {
        "outer": lambda p: torch.optim.SGD(p, 0.5, weight_decay=2**-10, foreach=False)
    },
    "unequal weights": {"weighted": True, "islands": 4},
    "unequal starts": {"unequal": True, "islands": 3},
    "several chunks": {"shapes": [(2100, 512), (9,)], "steps": 5},
}


def run(islands=2, split=False, dtype=torch.float32, weighted=False, unequal=False, **options):
    shapes = options.pop("shapes", pinned_runs.SHAPES)
    options.setdefault("compressor", FIXED)

    def island(group, rank):
        model = build_model("other" if unequal and rank == 0 else "start", shapes).to(dtype)
        parts = list(model) if split else [model]
        return train(group, rank, model, parts, weight=1 + rank * weighted, **options)

    return combined(in_group(islands, island))


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.filterwarnings("ignore:only .* weights moved")
def test_a_run_has_its_pinned_bits(name):
    assert run(**RUNS[name]) == PINNED[name]


@pytest.mark.process
def test_runs_with_several_ranks_have_their_pinned_bits(start, tmp_path):
    assert exit_codes([start(pinned_runs.with_ranks, i, tmp_path) for i in range(4)]) == [0] * 4
    by_rank = [json.loads((tmp_path / f"{index}.json").read_text()) for index in range(4)]
    for (layout, max_bytes), *digests in zip(RANK_RUNS, *by_rank, strict=True):
        assert combined(digests) == PINNED[f"{layout}{', budget' if max_bytes else ''}"]
