"""`status`: the state of a whole run, read from its bucket."""

import itertools
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from statistics import median

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from diloco_sparse.errors import FormatError, InputError
from diloco_sparse.transport.bucket_log import Log, Seat, StoredRecord

_RECENT = 20
"""How many of the last rounds show the run's pace, and who misses rounds."""
_COLUMNS = "site", "state", "last round", "missed", "tokens/s", "sent", "received"
_CURE = "Set balance_steps=true for the next run, or raise site.grace at the other sites"


def show_status(url: str, key: bytes | None, console: Console) -> None:
    is_there = "://" in url or Path(url).expanduser().is_dir()  # A missing folder is not made.
    if not is_there or not (log := Log(url, key)).manifest():
        raise InputError(f"{log.store.name if is_there else url} holds no run")
    seats = sorted(log.seats().values(), key=lambda seat: seat.name)
    round, _ = log.horizon(max((seat.round for seat in seats), default=0))
    while (last := log.record(round))[1] is not None:
        round += 1
    recent = list(itertools.islice(_records_before(log, round), _RECENT))[::-1]
    fragments, planned = (int(_largest(seats, note)) for note in ("fragments", "rounds"))
    fragments = max(fragments, 1)

    def shown(syncs: int) -> int:
        """A run may end with a further round, for the steps that its last one left unsent."""
        return min(syncs // fragments, planned or syncs)

    console.print(f"round    {shown(round)}" + (f" of {planned}" if planned else ""))
    if last[0]:
        console.print("state    finished")
    elif len(recent) > 1:
        pace = median(b.time - a.time for a, b in itertools.pairwise(recent))
        ago = _span(time.time() - recent[-1].time)
        console.print(f"pace     {pace * fragments:.1f} s a round; the last closed {ago} ago")
        if planned and any(seat.is_beating for seat in seats):
            console.print(f"left     about {_span(pace * (planned * fragments - round))}")

    metric = "reward" if any("reward" in seat.notes for seat in seats) else "loss"
    table = Table(*_COLUMNS, metric, box=box.SIMPLE_HEAD)
    for seat in seats:
        share = "{} of {}".format(*_missed(seat, recent, round))
        speed, value = _number(seat, "tokens_per_second", ",.0f"), _number(seat, metric, ".4f")
        row = _state(seat), str(shown(seat.round)), share, speed
        name = seat.name if seat.name.isprintable() else repr(seat.name)
        table.add_row(name, *row, decimal(seat.sent), decimal(seat.received), value)
    console.print(table)
    for seat in (seat for seat in seats if seat.is_beating):
        missed, rounds = _missed(seat, recent, round)
        if missed >= max(rounds / 4, 3):
            console.print(f"warning: {seat.name!r} keeps missing rounds. {_CURE}", style="yellow")


def _records_before(log: Log, round: int) -> Iterator[StoredRecord]:
    for earlier in reversed(range(round)):
        with suppress(FormatError):
            if (record := log.record(earlier)[1]) is None or record.adopted:
                return
            yield record


def _missed(seat: Seat, records: list[StoredRecord], round: int) -> tuple[int, int]:
    """How many rounds since the site came did not take its update, and how many there were."""
    records = records[max(len(records) - (round - seat.since), 0) :]
    taken = sum(any(offer.name == seat.name for offer in record.taken) for record in records)
    return len(records) - taken, len(records)


def _state(seat: Seat) -> str:
    if seat.left:
        return "left"
    if not seat.is_beating:
        return f"silent for {_span(time.time() - seat.time)}"
    return "needs a snapshot" if seat.needs_snapshot else "running"


def _largest(seats: list[Seat], note: str) -> float:
    values = (seat.notes.get(note) for seat in seats)
    return max((v for v in values if isinstance(v, float) and 0 < v < 2**48), default=0)


def _number(seat: Seat, note: str, form: str) -> str:
    return format(value, form) if isinstance(value := seat.notes.get(note), float) else "-"


def _span(seconds: float) -> str:
    return str(timedelta(seconds=max(round(seconds), 0)))
