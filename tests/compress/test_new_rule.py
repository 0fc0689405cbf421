"""The rule that docs/internals.md shows works as it stands there."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from tests.support.islands import Pushed, in_group, noise, same_bits

PAGE = Path(__file__).parents[2] / "docs/internals.md"


@pytest.fixture
def rule(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (path := tmp_path / "signs.py").write_text(code)
    return runpy.run_path(str(path))["Signs"]()


def test_islands_agree_and_error_feedback_loses_nothing(rule):
    start = noise(0, 0.05)
    moves = [[noise(10 * step + rank + 1, 1e-3) for step in range(5)] for rank in range(2)]
    a, b = in_group(2, lambda group, rank: Pushed(group, start, compressor=rule).push(*moves[rank]))
    assert same_bits(a.anchor, b.anchor)
    assert a.reports[-1].payload_bytes < start.numel() / 4
    moved, held = sum(moves[0] + moves[1]) / 2, (a.residual + b.residual) / 2
    torch.testing.assert_close(start - a.anchor + held, moved, rtol=0, atol=1e-6)
