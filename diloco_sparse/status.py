"""`status`: the state of a whole run, read from its bucket."""

import itertools
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from statistics import median

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from diloco_sparse import FormatError
from diloco_sparse.bucket.formats import Record, Seat
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.bucket.roster import read_seats
from diloco_sparse.errors import InputError

_RECENT = 20
"""How many of the last rounds show the run's pace, and who misses rounds."""
_COLUMNS = "site", "state", "last round", "missed", "tokens/s", "sent", "received"


def open_run(url: str, key: bytes | None) -> RunObjects:
    """A bucket's objects, if it holds a run. A folder that is not there is not made."""
    if "://" in url or Path(url).expanduser().is_dir():
        objects = RunObjects(url, key)
        if objects.manifest() is not None:
            return objects
        url = objects.store.name
    raise InputError(f"{url} holds no run")


def show_status(url: str, key: bytes | None, console: Console) -> None:
    objects = open_run(url, key)
    seats = sorted(filter(None, read_seats(objects)), key=lambda seat: seat.name)
    round, finished = _end_of_log(objects, max((seat.round for seat in seats), default=0))
    recent = list(itertools.islice(_records_before(objects, round), _RECENT))[::-1]
    fragments, planned = (int(_largest(seats, note)) for note in ("fragments", "rounds"))
    fragments = max(fragments, 1)

    def shown(syncs: int) -> int:
        """A run may end with a further round, for the steps that its last one left unsent."""
        return min(syncs // fragments, planned or syncs)

    console.print(f"round    {shown(round)}" + (f" of {planned}" if planned else ""))
    if finished:
        console.print("state    finished")
    elif len(recent) > 1:
        pace = median(b.time - a.time for a, b in itertools.pairwise(recent))
        ago = _span(time.time() - recent[-1].time)
        console.print(f"pace     {pace * fragments:.1f} s a round; the last closed {ago} ago")
        if planned and any(map(is_beating, seats)):
            console.print(f"left     about {_span(pace * (planned * fragments - round))}")

    metric = "reward" if any("reward" in seat.notes for seat in seats) else "loss"
    table = Table(*_COLUMNS, metric, box=box.SIMPLE_HEAD)
    for seat in seats:
        table.add_row(
            _printable(seat.name),
            _state(seat),
            str(shown(seat.round)),
            "{} of {}".format(*_missed(seat, recent, round)),
            _number(seat, "tokens_per_second", ",.0f"),
            decimal(seat.sent),
            decimal(seat.received),
            _number(seat, metric, ".4f"),
        )
    console.print(table)
    for seat in filter(is_beating, seats):
        missed, rounds = _missed(seat, recent, round)
        if missed >= max(rounds / 4, 3):
            console.print(
                f"warning: {seat.name!r} keeps missing rounds. Set balance_steps=true for the next "
                "run, or raise site.grace at the other sites",
                style="yellow",
            )


def is_beating(seat: Seat) -> bool:
    """Whether a site's last heartbeat is recent, if its clock agrees with this machine's."""
    return not seat.left and time.time() - seat.time < seat.lease


def _end_of_log(objects: RunObjects, round: int) -> tuple[int, bool]:
    """The newest round, from one that is known, and whether all islands have finished there."""
    while True:
        sitting, record = objects.record(round)
        if record is None:
            return round, sitting > 0
        round += 1


def _records_before(objects: RunObjects, round: int) -> Iterator[Record]:
    for earlier in reversed(range(round)):
        try:
            if (record := objects.record(earlier)[1]) is None:
                return
        except FormatError as error:
            objects.warn(str(error))
        else:
            yield record


def _missed(seat: Seat, records: list[Record], round: int) -> tuple[int, int]:
    """How many rounds since the site came did not take its update, and how many there were."""
    records = records[max(len(records) - (round - seat.since), 0) :]
    taken = sum(any(offer.name == seat.name for offer in record.taken) for record in records)
    return len(records) - taken, len(records)


def _state(seat: Seat) -> str:
    if seat.left:
        return "left"
    if not is_beating(seat):
        return f"silent for {_span(time.time() - seat.time)}"
    return "needs a snapshot" if seat.needs_snapshot else "running"


def _largest(seats: list[Seat], note: str) -> float:
    values = (seat.notes.get(note) for seat in seats)
    return max((v for v in values if isinstance(v, float) and 0 < v < 2**48), default=0)


def _number(seat: Seat, note: str, form: str) -> str:
    return format(value, form) if isinstance(value := seat.notes.get(note), float) else "-"


def _span(seconds: float) -> str:
    return str(timedelta(seconds=max(round(seconds), 0)))


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
