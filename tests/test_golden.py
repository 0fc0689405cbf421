"""Stored formats, pinned by files that are never regenerated.

The functions down to `decode_version_1` follow docs/reference/formats.md and nothing else, so
the spec is tested too. results-*.json hold what the release that wrote each file made of it.
"""

import math
import secrets
import shutil
import struct
from typing import NamedTuple

import msgspec
import numpy as np
import pytest
import torch
import xxhash
import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from diloco_sparse import Bucket, Visible
from diloco_sparse.optimizer.state import Entry
from diloco_sparse.transport.base import Update
from diloco_sparse.transport.quorum import Hello
from diloco_sparse.wire import envelope, pytree
from diloco_sparse.wire.communicator import Communicator
from diloco_sparse.wire.primitives import concatenate
from tests.support import golden_ranks
from tests.support.golden import GOLDEN, KEY, LOUD, MOVE, SHAPE, SIZE, START, fingerprint, result_of
from tests.support.islands import (
    COMPRESSORS,
    Pushed,
    alone,
    exit_codes,
    flat,
    nesterov,
    plain_mean,
    same_bits,
)


def unwrap(message, key, expected_version=1):
    magic, version, length = struct.unpack_from("<4sHH", message)
    end = 8 + length + -length % 4
    head, rest = message[: end + 8], message[end + 8 :]
    assert (magic, version) == (b"DLCS", expected_version)
    assert head[end:] == xxhash.xxh3_128_digest(head[:end])[:8]
    place, _, salt = msgspec.msgpack.decode(message[8 : 8 + length])
    if key:
        subkey = HKDF(SHA256(), 32, salt, b"diloco-sparse message").derive(key)
        return place, AESGCM(subkey).decrypt(bytes(12), rest, head)
    assert rest[-16:] == xxhash.xxh3_128_digest(message[:-16])
    return place, rest[:-16]


def index_of(body):
    """The index, and all that comes before it."""
    at = len(body) - 4 - int.from_bytes(body[-4:], "little")
    return msgspec.msgpack.decode(body[at:-4]), body[:at]


def blocks_of(body, sizes):
    """The keys, levels and floats of each block."""
    (rows, *_), body = index_of(body)
    counts = np.array([row[:3] if row else [0, 0, 0] for row in rows])
    _, word_count, float_count = counts.sum(0)
    arrays = (
        np.frombuffer(zstandard.decompress(body[4 * (float_count + word_count) :]), np.uint8),
        np.frombuffer(body, "<u4", word_count, 4 * float_count),
        np.frombuffer(body, "<f4", float_count),
    )
    split = (
        np.split(array, ends[:-1]) for array, ends in zip(arrays, counts.cumsum(0).T, strict=True)
    )
    return [
        (*entries_of(symbols.tolist(), words.tobytes(), size), floats)
        for symbols, words, floats, size in zip(*split, sizes, strict=True)
    ]


def entries_of(symbols, words, size):
    bits = int.from_bytes(words, "little")

    def take(width):
        nonlocal bits
        bits, value = bits >> width, bits & (2**width - 1)
        return value

    keys, levels, key, sign, recent = [], [], -1, 1, 8 * (size // max(len(symbols), 1))
    for symbol in symbols:
        q, m, k = symbol >> 3, (symbol >> 1 & 3) + 1, (recent >> 4 | 1).bit_length() - 1
        r = take(k)
        q = q if q < 8 else 7 + 2 ** (q - 8) + take(q - 8)
        if m == 4:
            n = next(n for n in range(16) if take(1))
            m = 3 + 2**n + take(n)
        gap, sign = q * 2**k + r, -sign if symbol & 1 else sign
        key, recent = key + gap + 1, recent + gap - (recent >> 3)
        keys.append(key)
        levels.append(sign * m)
    return np.array(keys, int), np.array(levels, int)


def dither(text, places, slot):
    places = places.astype(np.uint32)
    x = int.from_bytes(xxhash.xxh3_128_digest(text.encode())[:4]) + places // 256
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return (x ^ x >> 16) + (157 * places << 24) + int(f"{slot:032b}"[::-1], 2)


def ranked(text, places, slot):
    """The place that each key stands for."""
    return places[np.argsort((dither(text, places, slot) >> 24).astype(np.uint8), kind="stable")]


class Chunk(NamedTuple):
    name: str
    start: int
    positions: np.ndarray
    """Where its weights lie in the whole tensor."""
    rows: int

    @property
    def places(self):
        end = self.start + len(self.positions)
        return np.arange(self.start - self.start % 256, end + -end % 256)


def chunks_of(shapes, parts):
    everything = [(n, len(shape) * [0], shape) for n, shape in enumerate(shapes.values())]
    for number, corner, shape in msgspec.msgpack.decode(parts) if parts else everything:
        name, whole = list(shapes.items())[number]
        box = tuple(slice(at, at + length) for at, length in zip(corner, shape, strict=True))
        positions = np.arange(math.prod(whole)).reshape(whole)[box].flatten()
        band = 64 * shape[-1] if len(shape) > 1 else 1
        length = max(2**20 // band, 1) * band
        for offset in range(0, len(positions), length):
            own = positions[offset : offset + length]
            width = shape[-1] if len(shape) > 1 else len(own)
            rows = width if width < min(64, len(own) // width) else len(own) // width
            yield Chunk(name, positions[0] + offset, own, rows)


def plain_values(compressor, size, keys, levels, floats):
    values = np.zeros(size, np.float32)
    if compressor == "topk":
        values[keys] = floats[np.searchsorted([-2, -1, 1, 2], levels)]
    else:
        values[keys if len(keys) else slice(None)] = floats
    return values


class Decoded(NamedTuple):
    values: dict
    """For each whole tensor, flattened."""
    steps: dict
    signs: dict
    """By the weight's position among all of the fragment's."""
    levels: np.ndarray


def decode(body, compressor, shapes, slot):
    (_, _, version, parts), _ = index_of(body)
    assert version == 2
    chunks = list(chunks_of(shapes, parts))
    rows = np.zeros(sum(chunk.rows for chunk in chunks), int)
    sizes = [len(chunk.places if compressor == "visible" else chunk.positions) for chunk in chunks]
    *blocks, signs, changes = blocks_of(body, [*sizes, 512, len(rows)])
    values, steps = (
        {name: np.zeros(math.prod(shape), np.float32) for name, shape in shapes.items()}
        for _ in "ab"
    )
    for chunk, size, (keys, levels, floats) in zip(chunks, sizes, blocks, strict=True):
        if compressor != "visible":
            values[chunk.name][chunk.positions] = plain_values(
                compressor, size, keys, levels, floats
            )
        elif len(keys):
            positions = chunk.positions[ranked(chunk.name, chunk.places, slot)[keys] - chunk.start]
            values[chunk.name][positions] = levels.astype(np.float32) * floats[0]
            steps[chunk.name][chunk.positions] = floats[0]
    rows[changes[0]] += changes[1]
    total, k = sum(map(math.prod, shapes.values())), signs[0]
    sampled = total * (1000 * k + 618 * k % 1000) // 512000
    return Decoded(values, steps, dict(zip(sampled, signs[1], strict=True)), rows)


def decode_version_1(body, compressor):
    """The values in an update of `START`."""
    ([(*_, exponent)], _), _ = index_of(body)
    if compressor != "visible":
        return plain_values(compressor, SIZE, *blocks_of(body, [SIZE])[0])
    [(keys, levels, _)] = blocks_of(body, [SIZE + 65 + 67])
    scales, weights = np.zeros(65 + 67), keys < SIZE
    scales[keys[~weights] - SIZE] = levels[~weights]
    assert scales[0] and scales[65 + 9]
    grouped, rest = np.split(np.arange(SIZE), [SIZE - SIZE % 256])
    positions = np.append(ranked("w:0", grouped, 0), rest)[keys[weights]]
    halvings = scales[positions // 67] + scales[65 + positions % 67]
    spacings = np.ldexp(1.0, np.frexp(START.flatten().numpy()[positions])[1] - 1 - 7)
    values = np.zeros(SIZE, np.float32)
    values[positions] = levels[weights] * np.maximum(2.0**exponent, spacings) / np.exp2(halvings)
    return values


def after(message, compressor, key=None, slot=0):
    """An island that has taken a round of this update alone."""
    site = Pushed(alone(), START, None, compressor=compressor)
    site.diloco.catch_up()
    message_id, body = envelope.unwrap(concatenate([message]), key)
    shared = site.diloco._shared
    shared.ledger[message_id.sender] = Entry(slot, b"")
    shared.commit([Update(message_id.sender, 1.0, body, shared.fragment.decode(body))], None, 0.0)
    return site


def statistics_of(site):
    """The sums over pairs of signs, and each contributor's levels."""
    pairs, told = site.diloco.state_dict()["outer"][0]["statistics"]
    return [torch.tensor(pairs, dtype=torch.float64), *(levels for _, levels, _ in told)]


@pytest.mark.parametrize(
    ("compressor", "key"), [*((c, None) for c in COMPRESSORS), ("visible", KEY)]
)
def test_an_update_of_version_1(compressor, key):
    golden = (GOLDEN / f"update-v1-{compressor}{'-sealed' * bool(key)}.bin").read_bytes()
    place, body = unwrap(golden, key)
    assert place[:4] == ["update", 0, 0, "paris"]
    anchor = START - torch.from_numpy(decode_version_1(body, compressor)).view(SHAPE)
    assert same_bits(anchor, after(golden, compressor, key).anchor)
    assert fingerprint(anchor) == result_of(f"update-v1-{compressor}")


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_an_update_of_version_2(compressor):
    """The island in slot 1 made it, from one step of Adam on `LOUD`, and sealed it."""
    golden = (GOLDEN / f"update-v2-{compressor}.bin").read_bytes()
    place, body = unwrap(golden, KEY)
    assert place[:4] == ["update", 0, 0, "rome"]
    found, site = decode(body, compressor, {"w": SHAPE}, slot=1), after(golden, compressor, KEY, 1)
    anchor, (_, levels) = (
        START - torch.from_numpy(found.values["w"]).view(SHAPE),
        statistics_of(site),
    )
    assert same_bits(anchor, site.anchor) and found.levels.tolist() == levels.tolist()
    assert fingerprint(anchor, levels) == result_of(f"update-v2-{compressor}")
    assert len(found.signs) > 500 and found.levels.all() and found.levels.argmax() == 0
    assert all(LOUD.flatten()[at].sign() == sign for at, sign in found.signs.items())


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_todays_update_follows_the_page(compressor, monkeypatch):
    messages = watch(monkeypatch)
    site = Pushed(alone(), START, None, torch.optim.Adam, compressor=compressor).push(LOUD)
    _, body = unwrap(messages[1], None)
    found, ((rows, *_), _) = decode(body, compressor, {"w": SHAPE}, slot=0), index_of(body)
    assert same_bits(START - torch.from_numpy(found.values["w"]).view(SHAPE), site.anchor)
    assert found.levels.tolist() == statistics_of(site)[1].tolist()
    assert [len(row) for row in rows] == [3, 3, 3]


def decode_shards(paths, shapes):
    """Join the updates of an island's ranks, which hold `golden_ranks.movement` rounded."""
    first, second = (decode(unwrap(p.read_bytes(), None)[1], "visible", shapes, 0) for p in paths)
    moved = flat(map(golden_ranks.movement, shapes))
    assert len(first.signs) + len(second.signs) == len(signs := first.signs | second.signs) == 512
    assert all(moved[at].sign() == sign for at, sign in signs.items())
    values = {name: first.values[name] + second.values[name] for name in shapes}
    for name in shapes.keys() - {"columns", "lone"}:  # Shards of rows have the whole's dither.
        steps, moved = first.steps[name] + second.steps[name], golden_ranks.movement(name).numpy()
        fractions = (dither(name, np.arange(moved.size), 0) >> 8).astype(np.float32) / 2**24
        assert np.array_equal(
            np.floor(moved.flatten() * (1 / steps) + fractions) * steps, values[name]
        )
    assert all(each.values[name].any() for each in (first, second) for name in ("columns", "rows"))
    return flat(map(torch.from_numpy, values.values()))


def test_the_updates_of_version_2_of_two_ranks():
    values = decode_shards(GOLDEN.glob("update-v2-rank-*.bin"), golden_ranks.SMALL)
    assert fingerprint(0 - values) == result_of("update-v2-ranks")


@pytest.mark.process
def test_two_ranks_go_on_from_version_1_and_write_in_the_whole_tensors_coordinates(start, tmp_path):
    shutil.copytree(GOLDEN / "bucket-v1-fsdp", tmp_path / "old")
    assert exit_codes([start(golden_ranks.run, index, tmp_path) for index in range(2)]) == [0, 0]
    values = decode_shards(tmp_path.glob("new/updates/*"), golden_ranks.SHAPES)
    assert torch.equal(-values, flat(torch.load(tmp_path / "weights-0")))


def watch(monkeypatch):
    """A list of the messages that islands send from now on."""
    messages, gather = [], Communicator.all_gather
    monkeypatch.setattr(
        Communicator, "all_gather", lambda *a: messages.append(a[1].tobytes()) or gather(*a)
    )
    return messages


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("greeting-v2", {"weight": 1.0, "run": bytes(range(8)), "outlook": None}),
        ("greeting-v2-outlook", {"stage": 3, "outlook": (100, 8, 4)}),
        ("greeting-v2-batches", {"introduction": xxhash.xxh3_128_hexdigest(b"plays")[:16]}),
    ],
)
def test_the_shorter_hellos_that_buckets_hold_are_read(name, fields):
    hello = Hello.unpack(unwrap((GOLDEN / f"{name}.bin").read_bytes(), None, 2)[1], "paris")
    assert {field: getattr(hello, field) for field in fields} == fields


def test_a_greeting_of_version_3(monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", lambda size: bytes(range(size)))
    messages, site = watch(monkeypatch), Pushed(alone(), START, name="paris")
    site.diloco.introduce("plays")
    site.push(LOUD)
    golden = (GOLDEN / "greeting-v3.bin").read_bytes()
    (place, body), (place_today, body_today) = (unwrap(m, None, 3) for m in (golden, messages[0]))
    fields, today = map(msgspec.msgpack.decode, (body, body_today))
    # Each release may add to the terms, whose digest is the twelfth field.
    assert (place, fields[:11], fields[12:]) == (place_today, today[:11], today[12:])
    norm, tolerance, _, steps, _ = struct.unpack("<fffII", fields[10])
    assert (fields[7:9], fields[12:], steps) == (
        [bytes(range(8)), False],
        [0, None, "plays", None],
        1,
    )
    assert norm == pytest.approx(LOUD.norm().item(), rel=0.3) and tolerance == np.inf


def momentum_of(site):
    momentum = site.diloco.state_dict()["outer"][0]["state"]["w"].get("momentum_buffer")
    return [] if momentum is None else [momentum.clone()]


def assert_goes_on(site, move, outer):
    """A lone island's next round sends what its residual does not keep, and steps by that."""
    anchor, momentum, residual = site.anchor, momentum_of(site), site.residual
    sent = move + residual - site.push(MOVE).residual
    step = 0.7 * (sent + 0.9 * (0.9 * momentum[0] + sent)) if outer is nesterov else sent
    assert sent.any()
    torch.testing.assert_close(site.anchor, anchor - step, rtol=0, atol=1e-7)


BUCKETS = {
    # One island under the fixed rule, with a snapshot of its first round.
    "bucket-v1": (3, nesterov, {"key": KEY}),
    # The others have two islands of unequal weight. These use row and column scales.
    "bucket-v1-adaptive": (4, nesterov, {}),
    "bucket-v1-topk": (4, plain_mean, {"compressor": "topk"}),
    # These islands planned their steps. There is a snapshot of the third round.
    "bucket-v2": (4, None, {"key": KEY}),
    "bucket-v2-topk": (4, None, {"compressor": "topk"}),
    # A fork of bucket-v2 at its third round, in which one island has taken two more.
    "bucket-v4-fork": (5, None, {"key": KEY}),
}


@pytest.mark.parametrize(
    ("name", "given", "way"),
    [
        *((name, False, "copy" if "fork" in name else "replay") for name in BUCKETS),
        *((name, True, "replay") for name in BUCKETS if "v1" in name),
        ("bucket-v1", True, "copy"),
        ("bucket-v1", False, "copy"),
        ("bucket-v2", False, "copy"),
    ],
)
def test_a_bucket_opens_and_goes_on_under_its_outer_step(name, given, way, tmp_path):
    (rounds, outer, options), url = BUCKETS[name], shutil.copytree(GOLDEN / name, tmp_path / "run")
    for update in url.glob("updates/000000000000-*") if way == "copy" else ():
        update.unlink()
    site = Pushed(
        Bucket(url, min_islands=1), START, outer if given else None, name="rome", **options
    )
    site.diloco.catch_up()
    state = momentum_of(site) if outer else statistics_of(site)
    assert fingerprint(site.anchor, *state) == result_of(name)
    assert site.diloco.settings["outer"]["class"] == ("SGD" if outer else "None")
    if outer:
        assert_goes_on(site, MOVE, outer)
    else:
        assert not same_bits(site.anchor, site.push(LOUD).anchor)
    site.diloco.__exit__(RuntimeError)
    assert (site.reports[0].round, site.reports[0].healed) == (rounds + 1, way)
    later = Pushed(Bucket(url, read_only=True), START, outer, name="bern", **options)
    later.diloco.catch_up()
    assert same_bits(later.anchor, site.anchor)


def resumed(name, outer, **options):
    state = torch.load(GOLDEN / f"{name}.pt", weights_only=True)
    weights = (state["in_flight"][0] if state["in_flight"] else state["anchor"])["w"]
    if state["in_flight"]:
        options |= {"sync_every": 2, "fragment_sync_delay": 1}
    site = Pushed(alone(), weights, outer, name="paris", **options)
    assert site.diloco.load_state_dict(state)
    return site, state


@pytest.mark.parametrize("outer", [nesterov, None])
@pytest.mark.parametrize(
    ("name", "run_id"),
    [
        ("state-v1", "e59f82abc93e4739"),
        ("state-v2", "0001020304050607"),
        ("state-v2-in-flight", "076b4133b75e098c"),
    ],
)
def test_an_older_state_resumes(name, run_id, outer):
    # This compressor's rule is as it was, so the next round has the bits that it had then.
    site = resumed(name, outer, compressor="pulse")[0].push(-MOVE)
    assert (site.diloco.round, site.diloco.run_id) == (3, run_id)
    assert fingerprint(site.anchor, site.residual) == result_of(name)

    site, state = resumed(name, outer)
    assert site.step_size == 2.0 ** state["steps"][0][1]
    assert_goes_on(site, -LOUD if state["in_flight"] else MOVE, nesterov)


@pytest.mark.parametrize("name", ["state-v3", "state-v4"])
def test_a_state_under_the_own_outer_step_resumes(name):
    """One of two islands under the own outer step and a budget, with an update in flight."""
    site, _ = resumed(name, None, compressor=Visible(max_bytes=1250))
    state = torch.load(GOLDEN / "state-v4.pt")  # The same state, in today's format.
    (skeleton, tensors), today = pytree.flatten(state), pytree.flatten(site.diloco.state_dict())
    assert skeleton == today[0] and all(same_bits(t, today[1][k]) for k, t in tensors.items())
    assert fingerprint(site.anchor, site.residual, *statistics_of(site)) == result_of("state-v3")
    before, moved = site.anchor - site.residual, site.anchor - site.model["w"].detach()
    update = before - (site.push(MOVE).anchor - site.residual)
    assert site.diloco.round == 3
    assert 1.1 < update.norm() / moved.norm() < 2.5  # The stored stretch still applies.
