"""Reads what the commands leave behind."""

import json
import multiprocessing
import struct
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from wandb.proto.wandb_internal_pb2 import Record


def arms(folder: str = "runs/test") -> list[dict]:
    return json.loads(Path(folder, "summary.json").read_text())["arms"]


def digest(folder: str = "runs/test") -> str:
    """Of the last arm's final weights, which must be the same on every island."""
    (only,) = set(arms(folder)[-1]["digests"].values())
    return only


def read_until(process: psutil.Popen, text: str) -> str:
    seen = ""
    for line in process.stdout:
        seen += line
        if text in line:
            return seen
    raise AssertionError(f"the process ended without printing {text!r}:\n{seen}")


def wait_for(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    def runs(process: psutil.Process) -> bool:
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))


def kill(name: str) -> None:
    for process in multiprocessing.active_children():
        if process.name == name:
            process.kill()


def wandb_records(path: Path) -> list[Record]:
    """A .wandb file is a LevelDB log: blocks of 32 KiB, with records cut into framed pieces."""
    data, at, pieces, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # A whole record, or the last piece of one.
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def wandb_rows(path: Path) -> list[dict]:
    histories = [record.history for record in wandb_records(path) if record.HasField("history")]
    return [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in histories
    ]
