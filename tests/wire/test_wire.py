"""Round trips, refusals and fuzzing of every decoder."""

import struct
import sys
import tracemalloc
from collections import Counter, OrderedDict
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from diloco_sparse import FormatError, MismatchError, keys
from diloco_sparse.wire import envelope, payload, pytree
from diloco_sparse.wire.envelope import MessageId
from diloco_sparse.wire.payload import Block, Blocks, Payload, Table
from diloco_sparse.wire.primitives import concatenate, pack, unpack
from tests.support.damage import array, damaged

KEY = bytes(range(32))
MESSAGE_ID = MessageId("update", 5, 1, "paris", bytes(16))
TABLE = Table(chunks=[1, 300, 5000], buffers=[2], statistics=[512], parts=b"half")


def random_block(rng, size, density, largest):
    chosen = np.flatnonzero(rng.random(size) < density).astype(np.int32)
    levels = rng.integers(1, largest + 1, len(chosen)) * rng.choice([-1, 1], len(chosen))
    floats = rng.standard_normal(min(size, 3), np.float32)
    return Block(chosen, levels.astype(np.int32), floats)


def sample_payload():
    rng = np.random.default_rng(0)
    *blocks, signs = (random_block(rng, size, 0.1, 9) for size in TABLE.sizes)
    return payload.encode(Payload(Blocks.of(blocks), {0: b"ab"}, [signs]), TABLE)


@given(
    st.integers(0, 2**32),
    st.sampled_from([0, 1e-5, 0.01, 0.5, 1]),
    st.sampled_from([1, 4, 2**16]),
    st.lists(st.sampled_from([1, 2, 255, 4097, 100_000]), max_size=3),
)
def test_a_payload_comes_back_within_its_bound(seed, density, largest, sizes):
    rng = np.random.default_rng(seed)
    blocks = [random_block(rng, size, density, largest) for size in sizes]
    table = Table(sizes[:2], [8, 3], sizes[2:], bytes(seed % 99))
    data = payload.encode(Payload(Blocks.of(blocks[:2]), {1: b"xyz"}, blocks[2:]), table)
    decoded = payload.decode(data, table)
    assert len(data) <= table.max_size
    assert (
        len(
            payload.encode(
                Payload(Blocks.of([Block()] * len(table.chunks)), {0: bytes(8), 1: b"xyz"}), table
            )
        )
        <= table.bare_size
    )
    assert decoded.buffers == {1: b"xyz"} and len(decoded.statistics) == len(table.statistics)
    for before, after in zip(blocks, [*decoded.blocks, *decoded.statistics], strict=True):
        assert all(map(np.array_equal, before, after))


def test_the_longest_gap_after_a_dense_run():
    chosen, table = np.array([*range(100), 2**22 - 1], np.int32), Table([2**22])
    data = payload.encode(
        Payload(Blocks.of([Block(chosen, np.full_like(chosen, -32767))]), {}), table
    )
    assert payload.decode(data, table).blocks.keys.flat.tolist() == chosen.tolist()


def test_coding_is_near_the_entropy():
    size, density = 2**20, 0.005
    block = random_block(np.random.default_rng(0), size, density, 1)
    entropy = len(block.keys) * (np.log2(np.e / density) + 1) / 8
    assert len(payload.encode(Payload(Blocks.of([block]), {}), Table([size]))) < 1.04 * entropy


@settings(max_examples=1500)
@given(damaged(sample_payload()))
def test_a_damaged_payload_is_refused_or_stays_in_bounds(data):
    try:
        decoded = payload.decode(data, TABLE)
    except FormatError:
        return
    for block, size in zip([*decoded.blocks, *decoded.statistics], TABLE.sizes, strict=True):
        assert (np.diff(block.keys, prepend=-1, append=size) > 0).all()
        assert len(block.floats) <= size and np.isfinite(block.floats).all()


def forged(rows, symbols=b"", plain=b"", rest=(2, b"")):
    index = pack([rows, {}, *rest])
    return array(plain + zstandard.compress(symbols) + index + struct.pack("<I", len(index)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (forged([[2**22, 0, 0]]), "more values than its 10 weights"),
        (forged([[0, 2**22, 0]]), "shorter than its index"),
        (forged([[0, 0, 0, 127]]), "malformed payload index"),
        (forged([[1, 0, 0]], symbols=bytes(2**27)), "symbols do not match"),
        (forged([[1, 1, 0]], symbols=b"\xf8", plain=bytes(4)), "do not fit"),
        (forged([[0, 0, 1]], plain=struct.pack("<f", np.nan)), "non-finite"),
        (forged([]), "0 chunks, not 1"),
        (forged([None], rest=(2, b"half")), "other parts of the tensors"),
        (forged([None], rest=(3, b"")), "format version 3, not 2"),
        (forged([None], rest=()), "format version 1, not 2"),
        (array(b"\x92\xdd\xff\xff\xff\xff" + struct.pack("<I", 6)), "malformed payload index"),
        (array(b"\xff" * 4), "claims an index"),
        (array(b""), "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_false_claims_are_refused_before_they_are_allocated(data, cause):
    payload.decode(sample_payload(), TABLE)  # Loads the kernels.
    tracemalloc.start()
    with pytest.raises(FormatError, match=cause):
        payload.decode(data, Table([10]))
    assert tracemalloc.get_traced_memory()[1] < 2**20
    tracemalloc.stop()


@pytest.mark.parametrize("key", [None, KEY])
def test_every_changed_or_missing_byte_is_refused(key):
    message = envelope.wrap(b"twelve bytes", MESSAGE_ID, key)
    assert envelope.expect(message, MESSAGE_ID, key).tobytes() == b"twelve bytes"
    for at in range(len(message)):
        changed = message.copy()
        changed[at] ^= 1
        for bad in (changed, message[:at]):
            with pytest.raises(FormatError):
                envelope.expect(bad, MESSAGE_ID, key)


@given(damaged(envelope.wrap(b"body", MESSAGE_ID, None)) | st.binary().map(array))
def test_any_bytes_give_the_body_or_one_error(data):
    try:
        assert envelope.expect(data, MESSAGE_ID, None).tobytes() == b"body"
    except FormatError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize(
    "change",
    [
        {"purpose": "heal"},
        {"round": 6},
        {"fragment": 0},
        {"sender": "x"},
        {"base": b"1"},
        {"part": 1},
    ],
)
def test_a_message_out_of_its_place_is_refused_by_name(change, key):
    message = envelope.wrap(b"body", msgspec.structs.replace(MESSAGE_ID, **change), key)
    with pytest.raises(FormatError, match=f"out of place: its {next(iter(change))} is"):
        envelope.expect(message, MESSAGE_ID, key)


def test_a_sealed_body_cannot_be_moved_under_another_header():
    message = envelope.wrap(b"body", MESSAGE_ID, KEY)
    end = len(message) - 4 - 16 - 8
    head = message[:end].tobytes().replace(b"paris", b"tokyo")
    moved = concatenate([head, envelope.digest(head)[:8], message[end + 8 :]])
    with pytest.raises(FormatError, match="'tokyo' fails authentication"):
        envelope.unwrap(moved, KEY)


@pytest.mark.parametrize(("theirs", "ours"), [(KEY, bytes(32)), (KEY, None), (None, KEY)])
def test_a_wrong_key_is_refused_by_name(theirs, ours):
    with pytest.raises(MismatchError, match="wrong key: 'paris'"):
        envelope.unwrap(envelope.wrap(b"body", MESSAGE_ID, theirs), ours)


def test_the_same_round_is_never_sealed_with_the_same_stream():
    first, second = (envelope.wrap(bytes(64), MESSAGE_ID, KEY)[-80:] for _ in range(2))
    assert (first != second).mean() > 0.9 and (first != 0).mean() > 0.9


def test_another_version_is_refused_by_name():
    message = envelope.wrap(b"", MESSAGE_ID, None, version=2)
    with pytest.raises(MismatchError, match="format version differs: 2 there, 1 here"):
        envelope.unwrap(message, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_key_file_reads_as_people_save_it(tmp_path, encoding, monkeypatch):
    (path := tmp_path / "k").write_bytes(f"\r\n {KEY.hex().upper()}\r\n\r\n".encode(encoding))
    assert keys.load_key(path) == keys.load_key(str(path)) == KEY
    assert keys.load_key(None) is None
    monkeypatch.setenv("DILOCO_SPARSE_KEY_FILE", str(path))
    assert keys.load_key(None) == KEY
    monkeypatch.setenv("DILOCO_SPARSE_KEY", KEY[::-1].hex())
    assert keys.load_key(None) == KEY[::-1] != KEY


@pytest.mark.parametrize("store", ["s3://bucket/run", "abfss://box/run", "https://host/bucket"])
def test_a_remote_store_needs_a_key_or_the_word_none(store, monkeypatch):
    with pytest.raises(ValueError, match=r"no key.*keygen FILE.*DILOCO_SPARSE_KEY=none"):
        keys.require_key(None, store)
    assert keys.require_key(KEY, store) == KEY
    assert keys.require_key("none", store) is None
    for variable in ("DILOCO_SPARSE_KEY_FILE", "DILOCO_SPARSE_KEY"):
        monkeypatch.setenv(variable, "none")
        assert keys.require_key(None, store) is keys.load_key(None) is None
    monkeypatch.setenv("DILOCO_SPARSE_KEY", KEY.hex())
    assert keys.require_key(None, store) == KEY
    assert keys.require_key("none", store) is None


@pytest.mark.parametrize("store", [None, "runs/store", "/mnt/store", "file:///mnt/store"])
def test_a_folder_needs_no_key(store):
    assert keys.require_key(None, store) is None


def test_no_error_quotes_a_key(tmp_path, monkeypatch):
    (path := tmp_path / "k").write_text(KEY.hex()[:-1])
    monkeypatch.setenv("DILOCO_SPARSE_KEY", KEY.hex() + "00")
    for source in (path, KEY.hex(), KEY[:-1], None):
        with pytest.raises(ValueError, match="key") as caught:
            keys.load_key(source)
        assert KEY.hex()[:20] not in str(caught.value)


STATE = {
    "model": OrderedDict(w=torch.arange(6.0).view(2, 3).T.bfloat16(), empty=torch.zeros(0, 3)),
    0: [(0.9, 0.999), None, True, "text", b"raw", 2**100, {1, 2}, torch.float16],
    "milestones": Counter({30: 1}),
    "numpy": np.arange(3),
    "step": torch.tensor(7),
}


def send(skeleton, tensors):
    return envelope.wrap_pieces(pytree.to_pieces(skeleton, tensors), MESSAGE_ID, KEY)


def receive(messages, limit=2**20):
    return pytree.from_pieces(envelope.expect_pieces(iter(messages), MESSAGE_ID, KEY), limit)


def test_nested_state_travels_whole():
    assert repr(pytree.unflatten(*receive(send(*pytree.flatten(STATE))))) == repr(STATE)


def test_an_object_that_would_need_pickling_is_named():
    with pytest.raises(TypeError, match=r"user\['a'\]\[1\] has the type Linear"):
        pytree.flatten({"a": [0, torch.nn.Linear(1, 1)]}, "user")


@settings(max_examples=500)
@given(
    damaged(pytree.flatten(STATE)[0]) | st.sampled_from([b"\x91" * 10**5, b"\xdd\xff\xff\xff\xff"])
)
def test_a_damaged_skeleton_is_refused_or_is_plain_data(data):
    try:
        state = pytree.unflatten(bytes(data), pytree.flatten(STATE)[1])
    except FormatError:
        return
    assert isinstance(state, dict | list | tuple | set | str | bytes | int | float | None)


@settings(max_examples=500)
@given(damaged(pack([b"nonce", b"note", [["w", "torch.float32", [2, 3]]]])))
def test_a_damaged_heal_manifest_is_refused_or_small(manifest):
    messages = [envelope.wrap(manifest, MESSAGE_ID, KEY)]
    try:
        _, tensors = receive(messages)
    except (FormatError, MismatchError):
        return
    assert not any(tensor.numel() for tensor in tensors.values())


def test_parts_of_two_heals_do_not_mix():
    first, second = (list(send(b"", {"w": torch.ones(5)})) for _ in range(2))
    with pytest.raises(FormatError, match="out of place: its base"):
        receive([first[0], second[1]])
    with pytest.raises(MismatchError, match="past the limit"):
        receive(first, limit=19)


def test_a_list_that_claims_billions_of_items_allocates_nothing():
    tracemalloc.start()
    with pytest.raises(FormatError):
        unpack(b"\xdd\x7f\xff\xff\xff", list[int], "list")
    assert tracemalloc.get_traced_memory()[1] < 2**20
    tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reserves a file's room")
def test_large_tensors_arrive_in_files_that_later_writes_leave_alone():
    sent = {"odd": torch.ones(3, dtype=torch.int8), "large": torch.arange(2.0**18).view(4, -1)}
    _, received = pytree.from_pieces(pytree.to_pieces(b"", sent), 2**21)
    assert all(torch.equal(received[path], tensor) for path, tensor in sent.items())
    start = f"{received['large'].data_ptr():x}-"
    (line,) = (x for x in Path("/proc/self/maps").read_text().splitlines() if x.startswith(start))
    assert " rw-p " in line and line.endswith("(deleted)")
