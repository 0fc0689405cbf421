"""Messages of any length over real Gloo sockets."""

import numpy as np
import pytest

from diloco_sparse import FormatError
from diloco_sparse.wire.communicator import Communicator
from tests.support.islands import in_group


def message(seed, size):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@pytest.mark.parametrize("sizes", [(0, 0, 0), (1, 170, 171), (3_000_000, 0, 300_000)])
def test_gather_is_exact_and_unpadded(sizes):
    def island(backend, rank):
        group = Communicator(backend, rank, 3, "cpu", 60)
        return group.all_gather(message(rank, sizes[rank]), 2**22), group.traffic

    for rank, (gathered, traffic) in enumerate(in_group(3, island)):
        assert all(map(np.array_equal, gathered, map(message, range(3), sizes)))
        assert 2 * sizes[rank] <= traffic.sent < 2 * sizes[rank] + 800


def test_a_bystander_keeps_step_until_nobody_has_more():
    def island(backend, rank):
        group = Communicator(backend, rank, 3, "cpu", 60)
        received = group.all_to_all({1: message(0, 10**6)} if rank == 0 else {}, 10**6)
        return sum(map(len, received.values())), group.all_to_all({}, 0)

    assert in_group(3, island) == [(0, None), (10**6, None), (0, None)]


def test_a_message_past_the_limit_is_refused_from_its_length():
    def island(backend, rank):
        with pytest.raises(FormatError, match="past the limit, 1000 bytes"):
            Communicator(backend, rank, 2, "cpu", 60).all_gather(message(rank, 1001), 1000)

    in_group(2, island)


def test_the_window_follows_the_link():
    group = Communicator(None, 0, 2, "cpu", timeout=8)
    for bytes_per_second, window in [(1e9, 2**24), (1e5, 2**16), (3e6, 2**21), (10, 2**14)]:
        for _ in range(10):
            group._adapt(2**group._window_bits, 2**group._window_bits / bytes_per_second)
        assert 2**group._window_bits == window
