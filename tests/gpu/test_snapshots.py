"""The shared state leaves a GPU a piece at a time, beside training."""

import threading

import torch

from diloco_sparse import Bucket
from diloco_sparse.wire import pytree
from tests.support.islands import Pushed, nesterov, noise, same_bits


def test_a_snapshot_crosses_the_bus_on_another_thread_and_stream(pretend, tmp_path):
    shape = 128, 256
    site = Pushed(Bucket(tmp_path, min_islands=1), noise(0, 0.05, shape).cuda(), nesterov, name="a")
    site.diloco.catch_up()
    pretend.reset()
    site.push(*(noise(seed, 1e-5, shape).cuda() for seed in (1, 2)))
    assert pretend.counts["bytes down"] > 8 * 2**15
    assert pretend.by_thread[threading.current_thread()]["bytes down"] < 2**15
    assert pretend.by_stream[torch.cuda.current_stream()]["bytes down"] < 2**15
    site.diloco.__exit__(None)
    reader = Pushed(Bucket(tmp_path, read_only=True), torch.zeros(shape).cuda(), nesterov, name="b")
    reader.diloco.catch_up()
    assert same_bits(reader.anchor.cpu(), site.anchor.cpu())


def test_no_more_than_a_piece_of_a_tensor_is_on_the_host(pretend, monkeypatch):
    monkeypatch.setattr(pytree, "_PIECE", 4096)
    pieces = pytree.to_pieces(b"", {"w": noise(0, 1).cuda()})
    assert pytree.count_pieces(next(pieces)) == 1 + 16
    for number, _ in enumerate(pieces, 1):
        assert pretend.counts["bytes down"] == 4096 * number
