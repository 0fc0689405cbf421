"""Rows and columns with outsized gradients get finer steps."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from diloco_sparse import FormatError, SparseDiLoCo
from diloco_sparse.compress import chunks
from diloco_sparse.wire.payload import Block, Payload
from tests.support.islands import Pushed, alone, in_group, noise, plain_mean, same_bits

SHAPE, ROW, COLUMN = (300, 96), 200, 7
START = noise(0, 0.05, SHAPE)


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 8192)


def gradient(seed, column=COLUMN):
    values = noise(seed, 1.0, SHAPE)
    values[ROW] *= 9
    values[:, column] *= 100
    return values


class Adamant:
    """Adam moves every weight alike, so only its second moment tells the columns apart."""

    def __init__(self, group):
        self.model = nn.ParameterDict({"w": START.clone()})
        self.inner = torch.optim.AdamW(self.model.parameters(), 1e-4, betas=(0.9, 0.5))
        outer = plain_mean(self.model.parameters())
        self.diloco = SparseDiLoCo(group, [self.model], self.inner, outer, 2).__enter__()

    def train(self, gradients):
        for self.model["w"].grad in gradients:
            self.inner.step()
        return self

    def marked(self):
        marks = self.diloco.state_dict()["marks"]["w"]
        return {index: marks[index].item() for index in marks.nonzero().flatten().tolist()}


@pytest.mark.parametrize("islands", [2, 4])
def test_a_loud_column_is_marked_and_rounded_more_finely(islands):
    def island(group, rank):
        return Adamant(group).train(gradient(100 * rank + step) for step in range(20))

    sites = in_group(islands, island)
    assert same_bits(*(site.model["w"] for site in sites))
    assert sites[0].marked()[SHAPE[0] + COLUMN] == 4 and len(sites[0].marked()) < 30
    held = sum(site.diloco.state_dict()["residual"]["w"] for site in sites)
    assert held[:, COLUMN].std() < 0.3 * held[:, COLUMN + 1].std()


def test_without_adam_the_last_gradient_sets_the_marks_and_nothing_is_lost():
    moves = [1e-5 * gradient(seed) for seed in range(1, 6)]
    site = Pushed(alone(), START).push(*moves)
    marks = site.diloco.state_dict()["marks"]["w"]
    assert marks[ROW] >= 1 and marks[SHAPE[0] + COLUMN] == 4
    torch.testing.assert_close(START - site.anchor + site.residual, sum(moves), rtol=0, atol=1e-7)


def test_marks_follow_the_gradients_within_sixteen_rounds():
    site = Adamant(alone()).train(gradient(step) for step in range(4))
    marked = site.train(gradient(step, column=50) for step in range(32)).marked()
    assert SHAPE[0] + 50 in marked and SHAPE[0] + COLUMN not in marked


def test_a_resumed_run_has_its_marks():
    unbroken, resumed = Adamant(alone()).train(map(gradient, range(4))), Adamant(alone())
    for part in ("model", "inner", "diloco"):
        getattr(resumed, part).load_state_dict(copy.deepcopy(getattr(unbroken, part).state_dict()))
    for site in (unbroken, resumed):
        site.train(gradient(step, column=50) for step in range(4))
    assert same_bits(unbroken.model["w"], resumed.model["w"])


@pytest.mark.parametrize("halvings", [-1, 5, 64])
def test_a_mark_out_of_range_is_refused(halvings):
    fragment = Pushed(alone(), START[:64]).diloco._shared.fragment
    block = Block(np.array([3, 64 * 96], np.int32), np.array([1, halvings], np.int32))
    with pytest.raises(FormatError, match="not this compressor's"):
        fragment.decode(fragment.encode(Payload([block], {})))
