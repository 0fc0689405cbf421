"""`status`: the state of a whole run, read from its bucket, or that of a store of weights."""

import itertools
import math
import time
from datetime import timedelta
from statistics import median

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from diloco_sparse.history import History, Seat, StoredRecord
from diloco_sparse.patches import Store

_RECENT = 20
"""How many of the last rounds show the run's pace, and who misses rounds."""
_COLUMNS = "site", "state", "last round", "missed", "tokens/s", "sent", "received"
_CURE = "Set balance_steps=true for the next run, or raise site.grace at the other sites"


def show_store(store: Store, console: Console) -> bool:
    """Print a store's newest publication, and return whether it has one."""
    if found := store.status():
        console.print(f"newest   publication {found.newest.number}, of step {found.newest.step}")
        console.print(f"age      {_span(found.age)}")
        console.print(f"state    the run {'has ended' if found.ended else 'has not ended'}")
    return bool(found)


def show_run(run: History, console: Console) -> None:
    seats, round = sorted(run.seats.values(), key=lambda seat: seat.name), run.newest
    recent = run.records(_RECENT)
    ends = (s.round + math.ceil(s.outlook[0] / max(s.outlook[1], 1)) for s in seats if s.outlook)
    end = run.planned * run.fragments or max(ends, default=0)
    now, last = run.shown(round), run.shown(end)
    console.print(f"round    {now} of {last}" if last >= max(now, 1) else f"round    {now}")
    offered = {offer.name for offer in run.offers}
    if run.has_finished:
        console.print("state    finished")
    elif any(seat.is_beating and seat.name in offered for seat in seats):
        absent, since = [seat for seat in seats if seat.name not in offered], run.open_since()
        awaited = [seat for seat in absent if seat.is_beating] or absent
        whom = ", ".join(repr(seat.name) for seat in awaited) or "more sites"
        ago = _span(time.time() - since.timestamp())
        console.print(f"waiting  for {whom} since {since:%F %T} UTC, {ago} ago")
    if len(recent) > 1 and not run.has_finished:
        pace = median(b.time - a.time for a, b in itertools.pairwise(recent))
        ago = _span(time.time() - recent[-1].time)
        console.print(f"pace     {pace * run.fragments:.1f} s a round; the last closed {ago} ago")
        if end > round and any(seat.is_beating for seat in seats):
            console.print(f"left     about {_span(pace * (end - round))}")
    console.print(f"bucket   {run.contents()}")

    metric = "reward" if any("reward" in seat.notes for seat in seats) else "loss"
    table = Table(*_COLUMNS, metric, "held-out", "s/step", box=box.SIMPLE_HEAD)
    for seat in seats:
        share = "{} of {}".format(*_missed(seat, recent, round))
        speed = _number(seat.notes.get("tokens_per_second"), ",.0f")
        row = _state(seat, offered), str(run.shown(seat.round)), share, speed
        figures = seat.notes.get(metric), seat.notes.get("held_out"), seat.step_seconds or None
        name = seat.name if seat.name.isprintable() else repr(seat.name)
        table.add_row(name, *row, *map(decimal, (seat.sent, seat.received)), *map(_number, figures))
    console.width = max(console.width, 200)  # Or rich would cut figures short.
    console.print(table)
    for seat in (seat for seat in seats if seat.is_beating):
        missed, rounds = _missed(seat, recent, round)
        if missed >= max(rounds / 4, 3):
            console.print(f"warning: {seat.name!r} keeps missing rounds. {_CURE}", style="yellow")


def _missed(seat: Seat, records: list[StoredRecord], round: int) -> tuple[int, int]:
    """How many rounds since the site came did not take its update, and how many there were."""
    records = records[max(len(records) - (round - seat.since), 0) :]
    taken = sum(any(offer.name == seat.name for offer in record.taken) for record in records)
    return len(records) - taken, len(records)


def _state(seat: Seat, offered: set[str]) -> str:
    if seat.left:
        return "left"
    if not seat.is_beating:
        return f"silent for {_span(time.time() - seat.time)}"
    if seat.needs_snapshot or seat.name in offered:
        return "needs a snapshot" if seat.needs_snapshot else "waiting"
    # Both times are by the site's own clock.
    if seat.stepped and (idle := seat.time - seat.stepped) > max(seat.lease, 5 * seat.step_seconds):
        return f"no step for {_span(idle)}"
    return "running"


def _number(value: object, form: str = ".4f") -> str:
    return format(value, form) if isinstance(value, float) else "-"


def _span(seconds: float) -> str:
    return str(timedelta(seconds=max(round(seconds), 0)))
