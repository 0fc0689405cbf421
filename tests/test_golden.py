"""Stored formats, pinned by files that are never regenerated.

`decode` below follows docs/reference/wire-format.md and nothing else, so the spec is tested too.
"""

import secrets
import shutil
import struct

import msgspec
import numpy as np
import pytest
import torch
import xxhash
import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from diloco_sparse import Bucket
from diloco_sparse.exchange.communicator import Communicator
from diloco_sparse.wire import envelope, payload
from diloco_sparse.wire.byte_arrays import concatenate
from tests.support.golden import GOLDEN, KEY, MOVE, SHAPE, SIZE, START
from tests.support.islands import COMPRESSORS, FIXED, RELEASED, Pushed, alone, nesterov, same_bits

LOUD = MOVE.clone()
LOUD[:, 9] *= 16  # The first row and this column get scales.
KEYS = {"visible": SIZE + 65 + 67}


def sent_today(compressor, monkeypatch, key=None):
    """A lone island after one round, with the greeting and the update that it made."""
    messages, gather = [], Communicator.all_gather
    monkeypatch.setattr(Communicator, "all_gather", lambda *a: messages.append(a[1]) or gather(*a))
    site = Pushed(alone(), START, compressor=compressor, name="paris", key=key).push(LOUD)
    return site, *messages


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


def decode(body, size):
    """The keys, levels, floats and exponent of an update with one chunk."""
    index_at = len(body) - 4 - int.from_bytes(body[-4:], "little")
    [(entries, words, floats, exponent)], _ = msgspec.msgpack.decode(body[index_at:-4])
    bits = int.from_bytes(body[4 * floats : 4 * (floats + words)], "little")

    def take(width):
        nonlocal bits
        bits, value = divmod(bits, 2**width)
        return value

    keys, levels, key, sign, recent = [], [], -1, 1, 8 * (size // max(entries, 1))
    for symbol in zstandard.decompress(body[4 * (floats + words) : index_at]):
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
    return keys, levels, np.frombuffer(body, "<f4", floats), exponent


def position_of_each_key():
    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    seed, whole = int.from_bytes(xxhash.xxh3_128_digest(b"w:0")[:4]), SIZE - SIZE % 256
    bands = [((mix((seed + i // 256) % 2**32) >> 24) + 157 * i) % 256 for i in range(whole)]
    return sorted(range(whole), key=bands.__getitem__) + list(range(whole, SIZE))


def values(compressor, keys, levels, floats, exponent):
    sent = np.zeros(SIZE, np.float32)
    if compressor == "visible":
        marks = {key - SIZE: level for key, level in zip(keys, levels, strict=True) if key >= SIZE}
        assert {0, 65 + 9} <= marks.keys()
        positions, levels = (
            np.take(position_of_each_key(), keys[: -len(marks)]),
            levels[: -len(marks)],
        )
        halvings = [marks.get(i // 67, 0) + marks.get(65 + i % 67, 0) for i in positions]
        spacings = np.ldexp(1.0, np.frexp(START.flatten().numpy()[positions])[1] - 1 - 7)
        sent[positions] = levels * np.maximum(2.0**exponent, spacings) / np.exp2(halvings)
    elif compressor == "topk":
        sent[keys] = [floats[[-2, -1, 1, 2].index(level)] for level in levels]
    else:
        sent[keys or slice(None)] = floats
    return torch.from_numpy(sent).view(SHAPE)


@pytest.mark.parametrize(
    ("compressor", "key"), [*((c, None) for c in COMPRESSORS), ("visible", KEY)]
)
def test_an_update_of_version_1(compressor, key, monkeypatch):
    golden = (GOLDEN / f"update-v1-{compressor}{'-sealed' * bool(key)}.bin").read_bytes()
    site, _, today = sent_today(RELEASED[compressor], monkeypatch, key)
    (place, body), size = unwrap(golden, key), KEYS.get(compressor, SIZE)
    assert place[:4] == ["update", 0, 0, "paris"]
    assert same_bits(START - values(compressor, *decode(body, size)), site.anchor)
    # zstd may change how it writes a frame, so today's message is compared once decoded.
    assert unwrap(today.tobytes(), key)[0] == place
    (block,) = payload.decode(envelope.unwrap(concatenate([golden]), key)[1], [size], []).blocks
    for theirs in (decode(body, size), decode(unwrap(today.tobytes(), key)[1], size)):
        assert all(map(np.array_equal, block, theirs))


def test_a_greeting_of_version_2(monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", lambda size: bytes(range(size)))
    golden, today = (GOLDEN / "greeting-v2.bin").read_bytes(), sent_today("visible", monkeypatch)[1]
    assert today.tobytes() == golden
    *_, run, joined, _, claim, _ = msgspec.msgpack.decode(unwrap(golden, None, 2)[1])
    norm, tolerance, _, steps, _ = struct.unpack("<fffII", claim)
    assert (run, joined, steps) == (bytes(range(8)), False, 1)
    assert norm == pytest.approx(LOUD.norm().item(), rel=0.3) and tolerance == np.inf


@pytest.mark.parametrize("start", [START, -START], ids=["by its log", "by its snapshot"])
def test_a_bucket_of_version_1_opens_and_goes_on(start, tmp_path):
    """It holds three rounds of one island, and a snapshot of the first."""
    unbroken = Pushed(alone(), START, nesterov, compressor=FIXED).push(LOUD, 2 * LOUD, -MOVE)
    bucket = Bucket(shutil.copytree(GOLDEN / "bucket-v1", tmp_path / "run"))
    site = Pushed(bucket, start, nesterov, name="rome", compressor=FIXED, key=KEY)
    site.diloco.catch_up()
    assert same_bits(site.anchor, unbroken.anchor)
    site.push(MOVE).diloco.__exit__()
    assert site.reports[0].round == 4


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_dict_resumes(version):
    unbroken = Pushed(alone(), START, nesterov, name="paris", compressor=FIXED).push(LOUD, 2 * LOUD)
    resumed = Pushed(alone(), unbroken.anchor, nesterov, name="paris", compressor=FIXED)
    resumed.diloco.load_state_dict(torch.load(GOLDEN / f"state-v{version}.pt", weights_only=True))
    for site in (unbroken, resumed):
        site.push(-MOVE)
    assert resumed.diloco.round == 3
    assert resumed.diloco.run_id == {1: "e59f82abc93e4739", 2: "0001020304050607"}[version]
    assert same_bits(unbroken.anchor, resumed.anchor)
    assert same_bits(unbroken.residual, resumed.residual)
