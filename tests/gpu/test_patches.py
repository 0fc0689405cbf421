"""Patches of tensors on a GPU are those of the host, and little else crosses the bus."""

import threading

import numpy as np
import pytest
import torch
import xxhash

from diloco_sparse import Follower, FormatError, MismatchError, Publisher, apply_patch, create_patch
from diloco_sparse.kernels import patch_cpu, patch_gpu
from diloco_sparse.patches import codec
from diloco_sparse.patches.format import Patch, Tail, Writer
from diloco_sparse.wire.primitives import concatenate, pack, tensor_bytes

# Zeros, subnormals, the largest values, infinities and NaNs with payloads, in BF16 and FP16.
SPECIAL = np.array([0, 1, 0x7F, 0x3FF, 0x7BFF, 0x7C00, 0x7C01, 0x7F7F, 0x7F80, 0x7FC1, 0x7FFF])
SPECIAL = np.concatenate([SPECIAL, SPECIAL | 0x8000]).astype(np.uint16)


class Bus:
    """Puts tensors on the GPU, and checks the traffic where the GPU is the one that counts it."""

    def __init__(self, gpu):
        self.gpu = gpu

    def put(self, tensors):
        """Copies, with the same ties, strides and offsets. The counts start afresh."""
        copies, storages = {}, {}
        for name, tensor in tensors.items():
            if (key := tensor.untyped_storage().data_ptr()) not in storages:
                whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                storages[key] = whole.cuda().untyped_storage()
            view = storages[key], tensor.storage_offset(), tensor.shape, tensor.stride()
            copies[name] = torch.empty(0, dtype=tensor.dtype, device="cuda").set_(*view)
        if self.gpu:
            self.gpu.reset()
        return copies

    def expect(self, waits=None, nbytes=None):
        """Check the waits and the downloaded bytes since the last call, by a number or a range."""
        if not self.gpu:
            return
        for key, expected in ("waits", waits), ("bytes down", nbytes):
            if expected is not None:
                allowed = expected if isinstance(expected, range) else [expected]
                assert self.gpu.counts[key] in allowed, key
        # Another thread would not work on the caller's stream.
        assert set(self.gpu.by_thread) == {threading.current_thread()}
        self.gpu.reset()


@pytest.fixture
def bus(gpu, monkeypatch):
    monkeypatch.setattr("diloco_sparse.patches.tensors.CHUNK", 2**11)
    monkeypatch.setattr("diloco_sparse.patches.tensors.SECTION", 2**12)
    monkeypatch.setattr("diloco_sparse.patches.gpu._LAUNCH", 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    bus = Bus(gpu)
    create_patch(*2 * [bus.put({"a": weights(0, 200)})])  # The first one uploads constants.
    return bus


def weights(seed, shape, dtype=torch.bfloat16, share=0.01):
    """The same start, with a share of the elements moved for each seed."""
    start = 0.05 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    moved = torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < share
    return (start * (1 + 0.05 * moved)).to(dtype)


def plain(seed, dtype=torch.bfloat16):
    return {"a": weights(seed, (3, 500), dtype), "b": weights(seed, 1024, dtype)}


def awkward(seed):
    tied, octets = weights(seed, 300), weights(seed, 1200).view(torch.uint8)
    noise = torch.randint(2**15, (200,), generator=torch.Generator().manual_seed(seed))
    return {
        "a tie": tied,
        "a tie too": tied,
        "dense": weights(seed, 200, share=0.5),
        "empty": torch.zeros(0, 3),
        "fp16": weights(seed, 333, torch.float16),
        "fp32": weights(seed, 200, torch.float32),
        "frozen": weights(0, 200),
        "noise": noise.short(),
        "odd": octets[:2347].clone(),
        "scalar": torch.tensor(seed),
        "strided": weights(seed, (5, 6, 10)).permute(2, 0, 1),
        "unaligned": octets[1:601],
    }


def same(first, second):
    def raw(tensors):
        return {name: tensor_bytes(tensor).tobytes() for name, tensor in tensors.items()}

    return raw(first) == raw(second)


def as_run(array):
    return torch.from_numpy(array.view(np.int16).copy()).cuda()


def test_the_hash_is_xxh3_128(gpu):
    """Around the ends of stripes and blocks, at every alignment. A whole chunk only on a GPU."""
    data = np.random.default_rng(0).integers(0, 2**16, 2**19 + 16, np.uint16)
    lengths = [121, 128, 129, 511, 512, 513, 544, 545, 1024, 1571, *[2**19] * (gpu is None)]
    run = as_run(data)
    olds = [run[i : i + n] for i, n in enumerate(lengths)]
    news = [run[-n:] for n in lengths]
    for i, sums in enumerate(patch_gpu.accumulate(olds, news).tolist()):
        pair = data[i : i + lengths[i]], data[-lengths[i] :]
        assert patch_gpu.merge(sums, 2 * lengths[i]) == tuple(map(xxhash.xxh3_128_digest, pair))


@pytest.mark.parametrize("shift", [7, 10, 15])
def test_the_kernels_equal_the_hosts(gpu, shift):
    rng = np.random.default_rng(shift)
    ragged = rng.normal(0x3000, 0x300, 1100).astype(np.uint16)
    pairs = [
        (np.repeat(SPECIAL, len(SPECIAL)), np.tile(SPECIAL, len(SPECIAL))),
        (ragged, np.where(rng.random(1100) < 0.1, ragged + 1, ragged)),
        (np.zeros(512, np.uint16), np.zeros(512, np.uint16)),
        # Exactly 3% of the changes have the lowest exponent.
        (np.repeat(np.uint16([0x400, 0x3000]), [3, 97]), np.full(100, 0x8000, np.uint16)),
    ]
    olds, news = ([as_run(pair[side]) for pair in pairs] for side in (0, 1))
    entries, shifts = torch.zeros(999, dtype=torch.int64, device="cuda"), [shift] * len(pairs)
    cursor = entries.new_zeros(())
    bases, counts = patch_gpu.diff(olds, news, shifts, [999] * len(pairs), entries, cursor)
    assert cursor.item() == counts.sum().item()
    found = list(
        map(patch_cpu.unpack_entries, np.split(entries.cpu().numpy(), counts.cumsum(0).tolist()))
    )
    for pair, base, (keys, at, distances, by_class) in zip(pairs, bases, found, strict=False):
        old, new = (np.pad(side, (0, -len(side) % 64), constant_values=0x7FFF) for side in pair)
        expected = patch_cpu.to_keys(old, new, patch_cpu.diff(old, new), shift)
        assert all(map(np.array_equal, (base.item(), keys, distances, by_class), expected))
        assert np.array_equal(at, patch_cpu.from_keys(old, shift, expected[0], keys, distances)[0])
    keys, _, distances, _ = zip(*found[:-1], strict=True)
    patch_gpu.add_deltas(olds, [*zip(shifts, bases.tolist(), keys, distances, strict=True)])
    assert all(map(torch.equal, olds, news))


def test_entries_stay_inside_their_buffer(gpu):
    olds = [torch.zeros(n, dtype=torch.int16, device="cuda") for n in (30, 4, 20)]
    buffer = torch.zeros(64, dtype=torch.int64, device="cuda")
    cursor = buffer.new_zeros(())
    patch_gpu.diff(olds, [old + 1 for old in olds], 3 * [7], 3 * [20], buffer[:10], cursor)
    assert cursor.item() == 24 and buffer[:10].all() and not buffer[10:].any()
    assert patch_cpu.unpack_entries(buffer[:4].cpu().numpy())[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kept", [0, 2**25])
def test_awkward_tensors_are_patched_in_place(bus, kept, monkeypatch):
    monkeypatch.setattr(codec, "_KEPT_BYTES", kept)
    with torch.inference_mode(not kept):
        target = bus.put(awkward(1))
    apply_patch(target, create_patch(awkward(1), awkward(2)))
    bus.expect(waits=3)
    assert same(target, awkward(2))


@pytest.mark.parametrize("sides", ["old new", "new"])
def test_awkward_tensors_give_the_hosts_patch(bus, sides):
    old = bus.put(awkward(1)) if "old" in sides else awkward(1)
    assert create_patch(old, bus.put(awkward(2))) == create_patch(awkward(1), awkward(2))
    bus.expect(waits=2 + len(sides.split()))


def test_overlapping_views_are_not_moved_twice(bus):
    def views(seed):
        return {"all": (whole := weights(seed, 3000)), "end": whole[2000:]}

    apply_patch(target := bus.put(views(1)), create_patch(views(1), views(2)))
    assert same(target, views(2))


def test_only_the_changes_cross_and_in_two_waits(bus):
    old, new = bus.put(plain(1)), bus.put(plain(2))
    patch = create_patch(old, new)
    bus.expect(waits=2, nbytes=3 * 144 + 8 * Patch(patch, None).changed)
    apply_patch(old, patch)
    bus.expect(waits=2, nbytes=3 * 128)
    assert same(old, new)


def test_changes_that_overflow_the_room_wait_for_another_round(bus, monkeypatch):
    monkeypatch.setattr("diloco_sparse.patches.tensors.SECTION", 2**11)
    monkeypatch.setattr("diloco_sparse.patches.gpu._MAX_TRANSFER", 2**12)
    shares = {"a": 0.09, "b": 0.09, "c": 0.09, "d": 0.09, "e": 0.5, "f": 0.01}
    old, new = ({n: weights(seed, 1024, share=s) for n, s in shares.items()} for seed in (1, 2))
    assert create_patch(bus.put(old), new) == create_patch(old, new)
    bus.expect(waits=range(5, 20))


def test_a_wrong_base_or_a_lying_patch_changes_nothing(bus):
    patch, target = create_patch(plain(1), plain(2)), bus.put(plain(3))
    with pytest.raises(MismatchError, match="wrong base"):
        apply_patch(target, patch)
    assert same(target, plain(3))
    sound, other = Patch(patch, None), Patch(create_patch(plain(1), plain(3)), None)
    writer, target = Writer(sound.schema, {}, None), bus.put(plain(1))
    for last, cause in ((other.body(1), "does not give the result"), (b"\1", "malformed")):
        bodies = [sound.body(0), last, pack(Tail(sound.base, sound.result, 0))]
        frames = [writer.frame(index, body) for index, body in enumerate(bodies)]
        with pytest.raises(FormatError, match=cause):
            apply_patch(target, concatenate([writer.start, *frames]))
        assert same(target, plain(1))


def test_masters_on_a_gpu_reach_a_model_on_a_gpu(bus, tmp_path):
    ours, hosts = (Publisher(tmp_path / name, snapshot_every=2) for name in ("gpu", "host"))
    follower = Follower(tmp_path / "gpu", served := bus.put(plain(0)))
    for seed in (1, 2, 3):
        masters = plain(seed, torch.float32)
        masters["b"][:3] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 2.0**-130]) * (-1) ** seed
        hosts.publish(masters), ours.publish(bus.put(masters))
        bus.expect(*((1, 5048) if seed == 1 else (2, range(1000))))
        assert hosts.flush() == ours.flush() == follower.update()
        bus.expect(waits=2, nbytes=range(400))
        assert same(served, {name: master.bfloat16() for name, master in masters.items()})
    stored = [{p.read_bytes() for p in tmp_path.glob(f"{side}/data/*")} for side in ("gpu", "host")]
    assert stored[0] == stored[1]
    follower.verify()
    served["a"][1, 1] += 1
    with pytest.raises(MismatchError, match="have changed since"):
        follower.verify()


def test_a_route_that_is_built_aside_reads_the_gpu_in_one_wait(bus, tmp_path):
    """A chunk that a worker thread read by itself would not be read on the caller's stream."""
    with Publisher(tmp_path) as publisher:
        for seed in (1, 2, 1):
            publisher.publish(plain(seed))
    follower = Follower(tmp_path, served := bus.put(plain(1)))
    follower.update(), bus.expect()
    assert follower.update(to=2).number == 2
    bus.expect(waits=2)
    assert same(served, plain(2))


def launch_all():
    """For test_compile.py."""
    runs, entries = [torch.zeros(1000, dtype=torch.int16)], torch.zeros(9, dtype=torch.int64)
    patch_gpu.accumulate(runs, runs)
    patch_gpu.diff(runs, runs, [7], [9], entries, entries.new_zeros(()))
    patch_gpu.add_deltas(runs, [(7, 0, *2 * [np.arange(2, dtype=np.int32)])])
