"""The results of short runs, pinned. A change that is not meant to alter results must keep them.

After one that is, `REPIN=1 pytest tests/optimizer/test_pinned.py` writes digests.json again.
"""

import json
import os

import pytest
import torch

from diloco_sparse import Visible
from tests.support import pinned_runs
from tests.support.golden import GOLDEN
from tests.support.islands import COMPRESSORS, exit_codes, in_group
from tests.support.pinned_runs import RANK_RUNS, build_model, combined, train

RUNS = {
    **{name: {"compressor": name} for name in COMPRESSORS},
    **{f"{name}, 5 islands": {"compressor": name, "islands": 5} for name in COMPRESSORS},
    "budget": {"compressor": Visible(max_bytes=2500)},
    "budget, 5 islands": {"compressor": Visible(max_bytes=22_000), "islands": 5},
    # The own outer step multiplies matrices, which machines round differently, except in these.
    "own step, alone": {"outer": None, "islands": 1},
    "own step, alpha": {"outer": None, "fragment_update_alpha": 0.5},
    "overlap": {"fragment_sync_delay": 1, "fragment_update_alpha": 0.5},
    "overlap, fragments, 4 islands": {"fragment_sync_delay": 1, "split": True, "islands": 4},
    "fp16 precision": {"compressor": Visible("fp16", {"*1.a": "fp8"}, step_scale=0.5)},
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

    def island(group, rank):
        model = build_model("other" if unequal and rank == 0 else "start", shapes).to(dtype)
        parts = list(model) if split else [model]
        return train(group, rank, model, parts, weight=1 + rank * weighted, **options)

    return combined(in_group(islands, island))


def pinned(name, found):
    """The digest that a run must have."""
    digests = json.loads((path := GOLDEN / "digests.json").read_text())
    if os.environ.get("REPIN"):
        digests[name] = found
        path.write_text(json.dumps(digests, indent=2) + "\n")
    return digests[name]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_has_its_pinned_bits(name):
    found = run(**RUNS[name])
    assert found == pinned(name, found)


@pytest.mark.process
def test_runs_with_several_ranks_have_their_pinned_bits(start, tmp_path):
    assert exit_codes([start(pinned_runs.with_ranks, i, tmp_path) for i in range(4)]) == [0] * 4
    by_rank = [json.loads((tmp_path / f"{index}.json").read_text()) for index in range(4)]
    for (layout, max_bytes), *digests in zip(RANK_RUNS, *by_rank, strict=True):
        found = combined(digests)
        assert found == pinned(layout + ", budget" * bool(max_bytes), found)
