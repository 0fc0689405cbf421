"""Creating and applying patches, in memory and between checkpoints."""

import json
import shutil
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from diloco_sparse import FormatError, MismatchError, apply_patch, create_patch
from diloco_sparse.kernels import patch_cpu as cpu
from diloco_sparse.keys import followers_key
from diloco_sparse.patches import codec, files, tensors
from diloco_sparse.patches.format import Patch, Tail, Writer, decode_section
from diloco_sparse.patches.tensors import Chunk, Layout, Weights
from diloco_sparse.wire.primitives import concatenate, pack
from tests.support.damage import damaged
from tests.support.golden import GOLDEN, KEY, golden_pair
from tests.support.islands import noise
from tests.support.patches import (
    clone,
    contents,
    identical,
    save_folder,
    step,
)

DTYPES = [getattr(torch, name) for name, _ in tensors.DTYPES.values() if hasattr(torch, name)]


def assert_round_trip(old, new):
    patch, result = create_patch(old, new), clone(old)
    apply_patch(result, patch)
    assert identical(result, new)
    return patch


@given(st.integers(0, 2**32), st.sampled_from([64, 640, 64_000]), st.sampled_from([1e-4, 0.02, 1]))
def test_keys_rank_changes_by_the_old_exponent(seed, size, density):
    rng = np.random.default_rng(seed)
    old = (rng.normal(0x3000, 0x300, size).astype(np.uint16)) | rng.choice([0, 0x8000], size)
    old = old.astype(np.uint16)
    new = np.where(rng.random(size) < density, rng.integers(0, 2**16, size), old).astype(np.uint16)
    positions = cpu.diff(old, new)
    assert positions.tolist() == np.flatnonzero(old != new).tolist()
    base, keys, distances, counts = cpu.to_keys(old, new, positions, 7)
    classes = np.clip((old.astype(int) & 0x7FFF) // 128 - base, 0, 11)
    order = np.argsort(classes, kind="stable")
    assert keys.tolist() == np.flatnonzero((old != new)[order]).tolist()
    assert counts.tolist() == np.bincount(classes[positions], minlength=12).tolist()
    found, values = cpu.from_keys(old, 7, base, keys, distances)
    assert found.tolist() == order[keys].tolist() and values.tolist() == new[found].tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "change", [lambda x: x + 1, lambda x: x ^ -(2**15), lambda x: x * 40503 + 7]
)
def test_every_16_bit_pattern(dtype, change):
    """Among zeros, so that the chunk is coded and not sent whole. Signs of zero and NaNs count."""
    old = torch.zeros(2**19, dtype=torch.int16)
    new = old.clone()
    old[::8] = torch.arange(-(2**15), 2**15)
    new[::8] = change(old[::8].long()).short()
    assert len(assert_round_trip({"w": old.view(dtype)}, {"w": new.view(dtype)})) < 2**18


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("share", [0.0, 0.01, 1.0])
def test_every_dtype_and_never_much_more_than_whole(dtype, share):
    generator = torch.Generator().manual_seed(0)
    shape, top = (61, 67 * dtype.itemsize), 2 if dtype is torch.bool else 256
    old, other = torch.randint(top, (2, *shape), generator=generator, dtype=torch.uint8)
    new = torch.where(torch.rand(shape, generator=generator) < share, other, old)
    patch = assert_round_trip({"t": old.view(dtype)}, {"t": new.view(dtype)})
    assert len(patch) < 500 + old.numel() * min(1, 5 * share)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kept", [0, 2**25])
def test_odd_tensors_in_many_sections(threads, kept, monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK", 2**12)
    monkeypatch.setattr(tensors, "SECTION", 2**14)
    monkeypatch.setattr(codec, "_KEPT_BYTES", kept)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)

    def odd(seed):
        usual = step(seed, 1e-4)
        return usual | {
            "tied": usual["w"],
            "strided": usual["w"].clone().T,
            "parameter": torch.nn.Parameter(usual["b"].clone()),
            "empty": torch.zeros(0, 3),
            "unaligned": torch.tensor([0, seed, 2, 3 * seed], dtype=torch.uint8)[1:],
        }

    target = odd(1)
    apply_patch(target, create_patch(odd(1), odd(2)))
    assert identical(target, odd(2)) and not target["strided"].is_contiguous()


def test_overlapping_views_are_not_moved_twice(monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK", 2**12)
    monkeypatch.setattr(tensors, "SECTION", 2**14)
    monkeypatch.setattr(codec, "_KEPT_BYTES", 0)

    def views(seed):
        w, b, _ = step(seed, 1e-4).values()
        return {"w": w, "rows": w[7:99], "transposed": w.T, "windows": b.unfold(0, 100, 1)}

    apply_patch(target := views(1), create_patch(views(1), views(2)))
    assert identical(target, views(2))


def test_tensors_that_are_tied_only_in_the_target_are_refused():
    old = step(0)["w"]
    patch = create_patch({"a": old, "b": old}, {"a": step(1)["w"], "b": step(2)["w"]})
    with pytest.raises(MismatchError, match="'b' and 'a' are tied here"):
        apply_patch({"a": old, "b": old}, patch)


def test_a_long_chain_and_an_empty_patch():
    master = noise(0, 0.05, (40, 50))
    published = {"w": master.bfloat16()}
    follower = clone(published)
    assert len(assert_round_trip(published, published)) < 400
    for seed in range(300):
        master += noise(seed + 1, 2e-5, (40, 50))
        apply_patch(follower, create_patch(published, published := {"w": master.bfloat16()}))
    assert identical(follower, published)


def test_the_old_exponent_makes_a_change_cost_under_a_byte():
    master = noise(0, 0.2, (2000, 1000))
    old, new = master.bfloat16(), (master + noise(1, 4e-6, master.shape)).bfloat16()
    changed = (old != new).sum().item()
    assert 0.005 < changed / old.numel() < 0.02
    assert len(create_patch({"w": old}, {"w": new})) < 0.9 * changed


@pytest.mark.parametrize(
    ("target", "error", "cause"),
    [
        (step(0), MismatchError, "wrong base: the patch is for"),
        (step(2), MismatchError, "already been applied"),
        (step(1) | {"w": torch.zeros(300, 211).bfloat16()}, MismatchError, "wrong base"),
        (step(1) | {"b": torch.zeros(211)}, MismatchError, r"'b' is F32 \[211\] in these weights"),
        ({"w": step(1)["w"]}, MismatchError, "'b' is absent"),
    ],
)
def test_a_dropped_repeated_or_misdirected_patch_changes_nothing(target, error, cause):
    before = clone(target)
    with pytest.raises(error, match=cause):
        apply_patch(target, create_patch(step(1), step(2)))
    assert identical(target, before)


PATCH = create_patch(step(1), step(2))


@settings(max_examples=400)
@given(damaged(PATCH) | st.integers(0, 1000))
def test_a_damaged_or_cut_patch_changes_nothing(data):
    target = step(1)
    data = PATCH[:data] if isinstance(data, int) else data.tobytes()
    if data != PATCH:
        with pytest.raises(FormatError):
            apply_patch(target, data)
        assert identical(target, step(1))


SOUND = Patch(PATCH, None)


@settings(max_examples=400)
@given(damaged(SOUND.body(0)))
def test_a_section_that_lies_under_a_sound_checksum_changes_nothing(body):
    writer, target = Writer(SOUND.schema, {}, None), step(1)
    tail = pack(Tail(SOUND.base, SOUND.result, 0))
    try:
        apply_patch(
            target, concatenate([writer.start, writer.frame(0, body), writer.frame(1, tail)])
        )
    except FormatError:
        assert identical(target, step(1))
    else:
        assert identical(target, step(2))


def test_a_table_that_claims_petabytes_is_refused_at_once():
    head = Writer({"w": Layout("F32", (2**40, 2**10))}, {}, None).start
    with pytest.raises(FormatError, match="table of tensors is malformed"):
        apply_patch({}, head.tobytes())
    with pytest.raises(FormatError, match="more changes than"):
        rows = pack([[[0, 0, 12 * [2**20]]], 12 * [b""]])
        body = concatenate([len(rows).to_bytes(4, "little"), rows])
        list(decode_section(body, [Chunk("w", 0, 128)]))


def test_the_key_is_found_in_the_environment(monkeypatch):
    monkeypatch.setenv("DILOCO_SPARSE_KEY", KEY.hex())
    patch = create_patch(step(1), step(2))
    with pytest.raises(MismatchError, match="wrong key"):
        apply_patch(step(1), patch, key="none")
    apply_patch(target := step(1), patch)
    assert identical(target, step(2))


def test_sealing():
    patch = create_patch(step(1), step(2), key=KEY)
    for key in (KEY, followers_key(KEY)):
        apply_patch(target := step(1), patch, key=key)
        assert identical(target, step(2))
    with pytest.raises(ValueError, match="this is a followers' key"):
        create_patch(step(1), step(2), key=followers_key(KEY))
    for data, key in ((patch, None), (patch, bytes(32)), (create_patch(step(1), step(2)), KEY)):
        with pytest.raises(MismatchError, match="wrong key"):
            apply_patch(step(1), data, key=key)


@pytest.mark.parametrize(("name", "key"), [("patch-v1.bin", None), ("patch-v1-sealed.bin", KEY)])
def test_a_patch_of_version_1(name, key):
    old, new = golden_pair()
    apply_patch(old, (GOLDEN / name).read_bytes(), key=key)
    assert identical(old, new)


def test_a_sharded_folder_comes_back_byte_for_byte(tmp_path):
    old = save_folder(tmp_path / "old", step(1), 2, config="1", tokenizer=9999 * "x", gone="")
    new = save_folder(tmp_path / "new", step(2), 3, config="2", tokenizer=9999 * "x")
    expected = contents(new)
    (new / "optimizer.pt").touch(), (new / "more").mkdir(), (new / "more/a").write_text("a")
    assert files.create_file(old, new, tmp_path / "patch", None) == ["optimizer.pt"]
    files.apply_file(old, files.open_patch(tmp_path / "patch", None), tmp_path / "out")
    assert (tmp_path / "out/more/a").read_text() == "a"
    shutil.rmtree(tmp_path / "out/more")
    assert contents(tmp_path / "out") == expected
    apply_patch(target := step(1), (tmp_path / "patch").read_bytes())
    assert identical(target, step(2))


def test_a_file_in_a_dtype_that_torch_lacks(tmp_path):
    header = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [4, 25], "data_offsets": [0, 75]}})
    for name, last in (("old", 0), ("new", 1)):
        data = struct.pack("<Q", len(header)) + header.encode() + bytes([*range(74), last])
        (tmp_path / name).write_bytes(data)
    files.create_file(tmp_path / "old", tmp_path / "new", tmp_path / "patch", None)
    files.apply_file(tmp_path / "old", files.open_patch(tmp_path / "patch", None), tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == data


def test_a_patch_from_memory_applies_to_a_file_and_a_refusal_leaves_nothing(tmp_path):
    save_file(step(1), old := tmp_path / "old.safetensors")
    (patch := tmp_path / "patch").write_bytes(create_patch(step(1), step(2)))
    files.apply_file(old, files.open_patch(patch, None), new := tmp_path / "new.safetensors")
    assert identical(load_file(new), step(2))
    before = contents(tmp_path)
    with pytest.raises(MismatchError, match="already been applied"):
        files.apply_file(new, files.open_patch(patch, None), tmp_path / "out")
    with pytest.raises(FileExistsError):
        files.apply_file(old, files.open_patch(patch, None), new)
    with pytest.raises(FormatError, match="not a safetensors file"):
        files.create_file(patch, new, tmp_path / "out", None)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["../x", "/tmp/x", "a/../../b", "a//b", "..", "a\\b", "", "C:x", ".hidden"]
)
@pytest.mark.parametrize("suffix", ["", ".safetensors"])
def test_a_name_never_leads_outside_its_folder(name, suffix, tmp_path):
    old = save_folder(tmp_path / "old", step(1), 1)
    with (tmp_path / "patch").open("wb") as file:
        encoder = codec.Encoder(Weights.of(step(1)), Weights.of(step(2)))
        file.writelines(encoder.frames(None, {name + suffix: b"{}"}))
    with pytest.raises(FormatError, match="not a plain file name"):
        files.apply_file(old, files.open_patch(tmp_path / "patch", None), tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"old", "patch"}
