"""A followed folder holds exactly one publication's files, and loses none of the user's."""

import json
import os
import shutil
from pathlib import Path

import pytest
from msgspec import structs
from safetensors.torch import load_file, save_file

from diloco_sparse import Follower, FormatError, MismatchError, Publisher
from diloco_sparse.keys import followers_key
from diloco_sparse.patches import Store
from diloco_sparse.patches.files import apply_file, create_file, open_patch
from tests.support.golden import GOLDEN, KEY, golden_pair
from tests.support.islands import together
from tests.support.patches import downloads, identical, publish, save_folder, step

OLD = {"config.json": b"old", "tokenizer.json": b"old", "chat_template.jinja": b"old", "a/b": b"1"}
NEW = {"config.json": b"new", "tokenizer.json": b"new", "templates/tools.jinja": b"", "a": b"2"}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fill(folder, files):
    for name, data in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)
    return folder


def tree(folder):
    paths = (path for path in Path(folder).glob("[!.]*") for path in (path, *path.rglob("*")))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def assert_holds(files, weights):
    found = tree("served")
    assert json.loads(found.pop("publication.json"))["whole"] and found.pop("model.safetensors")
    assert found == files and identical(load_file("served/model.safetensors"), weights)


@pytest.mark.parametrize("seed", [1, 9], ids=["the published weights", "other weights"])
def test_all_that_a_folder_began_with_is_set_aside(seed, monkeypatch):
    fill(save_folder(Path("served"), step(seed), 2), OLD | {"original/consolidated.pth": b"old"})
    save_file(step(seed), "served/consolidated.safetensors")
    before, seen = tree("served"), downloads(monkeypatch)
    files = NEW | {"tokenizer.json": bytes(2**25 + 1)}
    publisher = Publisher("store", files=fill("new", files | {"pytorch_model.bin": b"old"}))
    for version in (1, 2):
        assert publish(publisher, version) == Follower("store", "served").update()
        assert_holds(files, step(version))
    assert tree("served/.replaced") == before and not Path("served/.replaced-2").exists()
    assert seen.count("snapshot") == (seed != 1)


@pytest.mark.parametrize("restart", [2, 3])
def test_new_files_reach_a_follower_that_is_current(restart):
    follower = Follower("store", "served")
    publish(Publisher("store", files=fill("old", OLD)), 1, 2), follower.update()
    assert_holds(OLD, step(2))
    publisher = Publisher("store", files=fill("new", NEW), snapshot_every=2, keep_snapshots=1)
    for version in range(restart, restart + 4):
        assert publish(publisher, version) == follower.update()
        assert_holds(NEW, step(version))
    assert not list(Path("served").glob(".replaced*"))


def test_what_others_write_is_set_aside_at_the_next_poll():
    publish(Publisher("store", files=fill("new", NEW)), 1)
    (follower := Follower("store", "served")).update()
    untouched = Path("served/model.safetensors").stat().st_ino
    follower.update(), Follower("store", "served").update()
    assert Path("served/model.safetensors").stat().st_ino == untouched
    edits = {"config.json": b"mine"}, {"notes": b"mine"}, {"model.safetensors": b"torn"}
    for edit, aside in zip(edits, (".replaced", ".replaced-2", ".replaced-3"), strict=True):
        fill("served", edit), follower.update()
        assert_holds(NEW, step(1))
        assert tree(Path("served", aside)) == edit
    shutil.rmtree("served/templates"), follower.update()
    assert_holds(NEW, step(1))


def test_followers_share_a_folder():
    publisher = Publisher("store", files=fill("new", NEW))
    followers = [Follower("store", "served") for _ in range(4)]
    for version in range(1, 6):
        assert {publish(publisher, version)} == {*together(*(f.update for f in followers))}
        assert_holds(NEW, step(version))
    assert not list(Path("served").glob(".replaced*"))


def test_a_swap_that_was_cut_short_is_finished(monkeypatch):
    publish(Publisher("store", files=fill("old", OLD)), 1), Follower("store", "served").update()
    publish(Publisher("store", files=fill("new", NEW)), 2)

    def fail_at_the_config(path, target, replace=Path.replace):
        if path.name == "config.json":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", fail_at_the_config)
        Follower("store", "served").update()
    assert not json.loads(Path("served/publication.json").read_text())["whole"]
    Follower("store", "served").update()
    assert_holds(NEW, step(2))
    assert not list(Path("served").glob(".replaced*"))


@pytest.mark.parametrize(
    ("published", "stays"),
    [({}, OLD), ({"config.json": b"new"}, ["tokenizer.json", "chat_template.jinja"])],
)
def test_the_users_files_stand_in_for_those_that_are_not_published(published, stays):
    fill(save_folder(Path("served"), step(9), 2), OLD)
    publisher = Publisher("store", files=published and fill("new", published))
    for version in (1, 2):
        publish(publisher, version), Follower("store", "served").update()
        assert_holds(published | {name: OLD[name] for name in stays}, step(version))


@pytest.mark.parametrize("name", ["model.safetensors", "thesis.tex"])
def test_a_folder_with_something_else_is_left_alone(name):
    publish(Publisher("store", files=fill("new", NEW)), 1)
    Path("served").mkdir(), save_file({"other": step(0)["b"]}, f"served/{name}")
    before = tree("served")
    with pytest.raises(MismatchError, match="name an empty folder"):
        Follower("store", "served").update()
    assert tree("served") == before


def test_a_model_goes_with_its_tokenizer_or_the_folder_has_none_that_loads():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes)).save_pretrained("start")
    hf.Qwen2Tokenizer(vocab={"a": 0, "b": 1}, merges=[]).save_pretrained("start")
    model, publisher = hf.AutoModelForCausalLM.from_pretrained("start"), Publisher("store")
    publisher.publish(model), publisher.flush(), Follower("store", "served").update()
    assert hf.AutoTokenizer.from_pretrained("served").encode("ba") == [1, 0]

    model.resize_token_embeddings(10, mean_resizing=False)  # That tokenizer is not the model's now.
    publisher = Publisher("resized")
    publisher.publish(model), publisher.flush(), Follower("resized", "bare").update()
    with pytest.raises(ValueError):
        hf.AutoTokenizer.from_pretrained("bare")
    fill("bare", {name: data for name, data in tree("start").items() if "token" in name})
    Follower("resized", "bare").update()
    assert hf.AutoTokenizer.from_pretrained("bare").encode("ba") == [1, 0]


@pytest.mark.parametrize("has_code", [False, True])
def test_only_the_tokenizer_is_taken_from_where_a_model_was_loaded(has_code):
    config = b'{"auto_map": {}}' if has_code else b"{}"
    wanted = {"tokenizer.json", "tokenizer_config.json", "additional_chat_templates/tools.jinja"}
    others = {"hf_token.txt", "tokenized/train.arrow", "logs/10:00.txt", "code.py"}
    model = pytest.importorskip("tests.support.architectures").build("gemma3")
    model.config.save_pretrained(fill("start", dict.fromkeys(wanted | others, config)))
    model.name_or_path, publisher = "start", Publisher("store")
    publisher.publish(model), publisher.flush(), Follower("store", "served").update()
    assert tree("served").keys() & (wanted | others) == wanted | (
        {"code.py"} if has_code else set()
    )

    model.resize_token_embeddings(model.config.text_config.vocab_size + 1, mean_resizing=False)
    publisher = Publisher("resized")
    publisher.publish(model), publisher.flush(), Follower("resized", "bare").update()
    assert not Path("bare/tokenizer.json").exists()


def test_a_store_among_the_files_is_not_published_into_itself():
    fill("out", NEW)
    for version in (1, 2):
        publish(Publisher("out/store", files="out"), version)
    Follower("out/store", "served").update()
    assert_holds(NEW, step(2))


def test_a_patch_names_the_files_that_it_cannot_carry():
    old, new = (save_folder(Path(f"v{seed}"), step(seed), 1) for seed in (1, 2))
    before = tree(new)
    fill(old, {"10:00.log": b""}), fill(new, {"logs/11:00.log": b""})
    assert create_file(old, new, Path("patch"), None) == ["logs/11:00.log"]
    apply_file(old, open_patch(Path("patch"), None), Path("result"))
    assert tree("result") == before


def test_nothing_piles_up_where_a_move_changes_a_files_time(monkeypatch):
    def move(path, target, replace=Path.replace):
        os.utime(replace(path, target), (1, 1))

    monkeypatch.setattr(Path, "replace", move)
    publisher = Publisher("store", files=fill("new", NEW))
    for version in (1, 2):
        publish(publisher, version), Follower("store", "served").update()
    assert_holds(NEW, step(2))
    assert not list(Path("served").glob(".replaced*"))


def test_a_file_cannot_lead_outside_the_folder():
    publish(Publisher("store"), 1)
    store = Store("store", None)
    forged = store.upload_files(2, {"a/../../escaped": b"x"})
    store.claim(structs.replace(store.manifests()[1], number=2, files=forged))
    with pytest.raises(FormatError, match="not a plain file name"):
        Follower("store", "served").update()
    assert not list(Path().rglob("escaped"))


def test_the_islands_key_is_never_published():
    fill("new", {"secrets/run.key": KEY.hex().encode()})
    with pytest.raises(ValueError, match="holds the islands' key"):
        Publisher("store", files="new", key="new/secrets/run.key")


def test_a_folder_and_a_store_of_version_1_are_continued():
    shutil.copytree(GOLDEN / "store-v1", "store")
    old, new = golden_pair()
    marker = {"version": 1, "number": 1, "step": 10, "digest": 32 * "0", "whole": True}
    fill("served", OLD | {"publication.json": json.dumps(marker).encode()})
    save_file(old, "served/model.safetensors")
    assert Follower("store", "served").update().step == 20
    assert_holds(OLD, new)
    assert not Path("served/.replaced").exists()
    with Publisher("store", dtype=None, files=fill("new", NEW)) as resumed:
        resumed.publish(old, 21, run="a")
    assert Follower("store", "served").update().number == 3
    assert_holds(NEW, old)


def test_a_folder_and_a_store_of_version_2():
    shutil.copytree(GOLDEN / "store-v2", "store")
    Path("served").mkdir(), shutil.copy(GOLDEN / "publication-v2.json", "served/publication.json")
    assert Follower("store", "served", key=followers_key(KEY)).update().step == 20
    assert_holds(NEW, golden_pair()[1])
