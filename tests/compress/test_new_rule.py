"""The rules that docs/internals.md shows work as they stand there."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.islands import Pushed, alone, in_group, noise, same_bits

PAGE = Path(__file__).parents[2] / "docs/internals.md"


@pytest.fixture
def page(tmp_path):
    code = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (path := tmp_path / "signs.py").write_text("\n".join(code))
    return runpy.run_path(str(path))


@pytest.mark.parametrize("name", ["Signs", "SignsInTurns"])
def test_islands_agree_and_error_feedback_loses_nothing(page, name):
    start, rule = noise(0, 0.05), page[name]()
    moves = [[noise(10 * step + rank + 1, 1e-3) for step in range(5)] for rank in range(2)]
    a, b = in_group(2, lambda group, rank: Pushed(group, start, compressor=rule).push(*moves[rank]))
    assert same_bits(a.anchor, b.anchor)
    assert a.reports[-1].payload_bytes < start.numel() / 4
    moved, held = sum(moves[0] + moves[1]) / 2, (a.residual + b.residual) / 2
    torch.testing.assert_close(start - a.anchor + held, moved, rtol=0, atol=1e-6)


def test_an_encoders_state_is_saved_and_may_not_take_the_islands_keys(page, monkeypatch):
    first, second = (Pushed(alone(), noise(0, 1), compressor=page["SignsInTurns"]()) for _ in "ab")
    second.diloco.load_state_dict(first.push(noise(1, 1e-3)).diloco.state_dict())
    assert second.diloco.state_dict()["accepted"] == 1
    monkeypatch.setattr(page["Turns"], "state_dict", lambda _: {"round": 0})
    with pytest.raises(ValueError, match="Turns saves the key 'round'"):
        second.diloco.state_dict()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"floats": np.ones(1)}, "floats must be a flat numpy array of float32"),
        ({"floats": torch.ones(1)}, "floats must be a flat numpy array of float32"),
        ({"keys": np.int32([5, 3]), "levels": np.int32([1, 1])}, "keys must rise"),
        ({"keys": np.int32([3]), "levels": np.int32([0])}, "non-zero level"),
        ({"keys": np.int32([3]), "levels": np.int32([2])}, "its own `accepts` refuses"),
    ],
)
def test_a_malformed_block_is_blamed_on_its_compressor(page, change, cause):
    class Broken(page["Signs"]):
        def to_block(self, chunk, selection):
            return super().to_block(chunk, selection)._replace(**change)

    with pytest.raises(ValueError, match=f"Broken made a bad block for 'w': .*{cause}"):
        Pushed(alone(), noise(0, 1), compressor=Broken()).push(noise(1, 1e-3))
