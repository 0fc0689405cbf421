"""The compressor and the transport that docs/internals.md shows work as they stand there."""

import re
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from diloco_sparse.kernels import golomb
from diloco_sparse.wire.payload import Blocks
from tests.support.islands import Pushed, Site, alone, in_group, mlp, noise, same_bits, together

PAGE = Path(__file__).parents[1] / "docs/internals.md"


@pytest.fixture
def page(tmp_path):
    code = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (path := tmp_path / "signs.py").write_text("\n".join(code))
    return runpy.run_path(str(path))


def test_islands_agree_and_error_feedback_loses_nothing(page):
    start, rule = noise(0, 0.05), page["Signs"]()
    moves = [[noise(10 * step + rank + 1, 1e-3) for step in range(5)] for rank in range(2)]
    a, b = in_group(2, lambda group, rank: Pushed(group, start, compressor=rule).push(*moves[rank]))
    assert same_bits(a.anchor, b.anchor)
    assert a.reports[-1].payload_bytes < start.numel() / 4
    moved, held = sum(moves[0] + moves[1]) / 2, (a.residual + b.residual) / 2
    torch.testing.assert_close(start - a.anchor + held, moved, rtol=0, atol=1e-6)


def test_a_compressors_state_is_saved(page):
    first, second = (Pushed(alone(), noise(0, 1), compressor=page["Signs"]()) for _ in "ab")
    second.diloco.load_state_dict(first.push(noise(1, 1e-3)).diloco.state_dict())
    assert second.diloco.state_dict()["steps"] == (("w", 1),)


def test_a_transport_of_ones_own_heals_and_has_the_bits_of_a_process_group(page):
    def island(peers, rank):
        return Site(peers, rank, model=mlp(rank > 0)).train(7 + 3 * rank).finish().weights()

    shared = {}, threading.Barrier(3)
    found = together(*(lambda r=r: island(page["Threads"](str(r), *shared), r) for r in range(3)))
    assert same_bits(*found, *in_group(3, island))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"floats": np.ones(1)}, "floats must be a flat numpy array of float32"),
        ({"keys": np.int32([5, 3]), "levels": np.int32([1, 1])}, "keys must rise"),
        ({"keys": np.int32([3]), "levels": np.int32([0])}, "non-zero level"),
        ({"floats": np.ones(2**20, np.float32)}, "at most .* floats"),
        ({"floats": np.ones(2, np.float32)}, "its own `accepts` refuses"),
    ],
)
def test_a_malformed_block_is_blamed_on_its_compressor(page, change, cause):
    class Broken(page["Signs"]):
        def encode(self, *arguments):
            blocks, state = super().encode(*arguments)
            return Blocks.of(block._replace(**change) for block in blocks), state

    with pytest.raises(ValueError, match=f"Broken made .*{cause}"):
        Pushed(alone(), noise(0, 1), compressor=Broken()).push(noise(1, 1e-3))


ONE_ROUND = """
import sys, threading
from diloco_sparse import Bucket
from tests.support.islands import Site, cluster, together

def trace(frame, *_):
    files.add(frame.f_code.co_filename)

with cluster(2) as made:
    buckets = [Bucket(sys.argv[1], min_islands=2) for _ in "ab"]
    for peers in buckets, made.managers("ab"):
        sites = [Site(each, i, name=str(i), key=bytes(32)) for i, each in enumerate(peers)]
        for tracer in None, trace:
            files = set()
            threading.setprofile(tracer)
            together(*(lambda site=site: site.train(3) for site in sites))
        print(*(file for file in files if "/diloco_sparse/" in file))
"""


@pytest.mark.process
def test_a_round_runs_through_few_files(tmp_path):
    pytest.importorskip("torchft")
    command = [sys.executable, "-c", ONE_ROUND, tmp_path]
    lines = subprocess.check_output(command, cwd=PAGE.parents[1], text=True).splitlines()
    # A profiler does not see the entropy coder, which is compiled.
    counts = [len({*line.split(), golomb.__file__}) for line in lines]
    assert len(counts) == 2 and all(20 < count <= 35 for count in counts), lines
