import errno
import os
from fractions import Fraction
from pathlib import Path
from pickle import UnpicklingError
from signal import SIGTERM, raise_signal

import psutil
import pytest
import torch

from diloco_recipes.errors import StoppedError
from diloco_recipes.outputs import Checkpoints
from diloco_sparse import FormatError, MismatchError, StoreError, WaitTimeoutError
from tests.training.runs import load_checkpoint, train_here

FOLDER = Path("checkpoints")


def save(*steps: int) -> Path:
    return [Checkpoints(FOLDER).save({"step": step, "x": torch.ones(99)}) for step in steps][-1]


def flip_a_bit(path: Path) -> None:
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_the_newest_is_loaded_and_two_are_kept():
    assert load_checkpoint(FOLDER) is None
    save(1, 2, 3)
    assert load_checkpoint(FOLDER)["step"] == 3
    assert sorted(path.name for path in FOLDER.iterdir()) == ["000002", "000003"]


@pytest.mark.parametrize("file", ["state.pt", "manifest.json"])
@pytest.mark.parametrize(
    "damage", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:20])]
)
def test_a_damaged_one_falls_back_to_the_one_before(caplog, file, damage):
    damage(save(1, 2) / file)
    assert load_checkpoint(FOLDER)["step"] == 1
    assert "000002 is damaged" in caplog.text
    damage(save(3) / file)
    assert load_checkpoint(FOLDER)["step"] == 1
    assert len(list(FOLDER.glob("damaged-000002-*"))) == 2


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("open", "state.pt"),
        ("open", "manifest.json"),
        ("iterdir", FOLDER.name),
        ("iterdir", "000002"),
    ],
)
@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
def test_a_read_error_stops_the_resume_and_changes_nothing(monkeypatch, method, name, number):
    save(1, 2)
    real = getattr(Path, method)

    def fail(path, *arguments, **options):
        if path.name == name and path.parent.name != "000001":
            raise OSError(number, os.strerror(number))
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, method, fail)
        with pytest.raises((StoreError, OSError), match=os.strerror(number)):
            load_checkpoint(FOLDER)
    assert load_checkpoint(FOLDER)["step"] == 2 and len(list(FOLDER.iterdir())) == 2


def test_a_save_that_dies_leaves_the_last_one_in_force():
    save(1)
    with pytest.raises(Exception, match="pickle"):
        Checkpoints(FOLDER).save({"step": 2, "x": (step for step in ())})
    assert load_checkpoint(FOLDER)["step"] == 1
    save(3)
    assert load_checkpoint(FOLDER)["step"] == 3


def test_with_none_sound_it_does_not_quietly_start_again():
    flip_a_bit(save(1) / "state.pt")
    with pytest.raises(FormatError, match="every checkpoint"):
        load_checkpoint(FOLDER)


def test_a_later_format_is_refused_and_left_alone():
    (save(1, 2) / "manifest.json").write_text('{"version": 3}')
    with pytest.raises(MismatchError, match="has format 3"):
        load_checkpoint(FOLDER)
    assert len(list(FOLDER.iterdir())) == 2


def test_only_tensors_and_plain_values_are_loaded():
    Checkpoints(FOLDER).save({"step": Fraction(1, 2)})
    with pytest.raises(UnpicklingError):
        load_checkpoint(FOLDER)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_stop_in_mid_round_resumes_to_the_unbroken_runs_bits(tiny, in_process, optimizer):
    settings = [*tiny, "islands=1", "rounds=3", f"inner.optimizer={optimizer}"]
    with pytest.raises(StoppedError):
        train_here(settings, "broken", lambda step, _: step == 6 and raise_signal(SIGTERM))
    folder = Path("broken/islands/island-0/checkpoints")
    saved = load_checkpoint(folder)
    assert (saved["position"]["step"], saved["diloco"]["inner_steps"]) == (6, 2)
    assert ("muon" in saved) == (optimizer == "muon")
    del saved

    def maps_no_checkpoint(*_):
        """A file that is mapped would keep its room on the disk after it is deleted."""
        assert not any(str(folder.absolute()) in m.path for m in psutil.Process().memory_maps())

    assert train_here(settings, "broken", maps_no_checkpoint) == train_here(settings, "unbroken")


@pytest.mark.parametrize("release_1", [False, True])
def test_so_does_a_site_that_gave_up_waiting_for_a_round(tiny, in_process, release_1):
    """Release 1 marked such a checkpoint `in_round`, and did not count its last inner step."""
    settings = [*tiny, "site.island=island-0", "site.bucket=bucket", "site.grace=0"]
    with pytest.raises(WaitTimeoutError, match="max_wait"):
        train_here([*settings, "max_wait=1"], "broken")
    saved = load_checkpoint(folder := Path("broken/islands/island-0/checkpoints"))
    assert (saved["position"]["step"], saved["diloco"]["inner_steps"]) == (4, 4)
    if release_1:
        saved["position"]["in_round"], saved["diloco"]["inner_steps"] = True, 3
        Checkpoints(folder).save(saved)
    alone = [*settings, "site.min_islands=1"]
    resumed = train_here([*alone, "site.bucket=second"], "broken")
    assert resumed == train_here([*alone, "site.bucket=third"], "unbroken")
