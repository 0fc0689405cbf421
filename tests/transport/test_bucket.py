"""What only a bucket does: catching up from its log, snapshots, and a store that misbehaves."""

import copy
import errno
import queue
import shutil
import tempfile
import threading
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.flaky_s3 import Faults, FlakyS3
from diloco_sparse import (
    Bucket,
    DiLoCoError,
    FormatError,
    MismatchError,
    StoreError,
    WaitTimeoutError,
)
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport.base import Deadline
from diloco_sparse.transport.bucket_log import Log
from diloco_sparse.transport.bucket_rounds import BucketTransport
from diloco_sparse.transport.quorum import tag
from diloco_sparse.wire import pytree
from tests.support.faults import train_all
from tests.support.islands import Pushed, Site, in_group, mlp, nesterov, noise, same_bits, together
from tests.training.outputs import wait_for

GOLDEN, ZEROS = Path(__file__).parents[1] / "golden", torch.zeros(128, 128)
BUCKET_OPTIONS = {"min_islands", "grace", "lease", "snapshot_every", "read_only", "store_options"}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def island(folder):
    """Makes a `Site`, or with `start` a `Pushed`. By default a round waits for nobody."""

    def make(name, start=None, url=folder, **options):
        chosen = {key: options.pop(key) for key in BUCKET_OPTIONS & options.keys()}
        bucket = Bucket(url, **{"min_islands": 1, "grace": 0, "lease": 1} | chosen)
        options |= {"name": name, "max_wait": options.get("max_wait", 60)}
        options.setdefault("key", "none")
        if start is None:
            made = Site(bucket, ord(name) - ord("a"), **options)
        else:
            made = Pushed(bucket, start, **options)
        stack.callback(made.diloco.__exit__, RuntimeError)
        return made

    with ExitStack() as stack:
        yield make


@pytest.fixture
def server():
    with FlakyS3() as running:
        yield running


def on(server):
    return {"url": "s3://bucket/run", "store_options": server.options()}


def leave(*sites):
    for site in sites:
        site.diloco.__exit__(RuntimeError)


def pair(island, steps, **options):
    """Two islands that have trained together and left, so that no snapshot was needed."""
    sites = train_all([island(name, min_islands=2, grace=30, **options) for name in "ab"], steps)
    together(*(site.finish for site in sites))
    leave(*sites)
    return sites


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("outer", [None, nesterov])
def test_a_newcomer_replays_the_log_when_every_machine_is_gone(island, folder, outer):
    a, _ = pair(island, 12, outer=outer)
    shutil.rmtree(folder / "snapshots")
    c = island("c", outer=outer)
    c.diloco.catch_up()
    assert c.diloco.round == 4 and same_bits(c.weights(), a.weights())
    (report,) = c.train(3).reports
    assert (report.round, report.healed, report.contributors) == (5, "replay", ("c",))


def test_a_run_that_one_island_began_survives_with_nothing_but_the_bucket(island):
    leave(a := island("a").train(9))
    again = island("a")
    again.diloco.catch_up()
    assert same_bits(again.weights(), a.weights()) and again.diloco.run_id == a.diloco.run_id


@pytest.mark.parametrize("outer", [None, nesterov])
def test_snapshots_bound_the_storage(island, folder, outer):
    a = island("a", snapshot_every=3, outer=outer)
    for _ in range(6):
        a.train(9).finish()
    leave(a)
    assert len(list(folder.glob("snapshots/*"))) == 2 * 2
    assert len(list(folder.glob("updates/*"))) <= 9 and len(list(folder.glob("offers/*"))) <= 12
    b = island("b", outer=outer)
    b.diloco.catch_up()
    assert same_bits(b.weights(), a.weights()) and b.train(3).reports[0].healed == "copy"


def test_the_pieces_of_a_snapshot_travel_together_and_the_last_comes_last(island, monkeypatch):
    monkeypatch.setattr(pytree, "_PIECE", 2**13)
    four, done = threading.Barrier(4), []

    def meeting(transfer):
        def run(objects, path, *rest, **options):
            piece = int(path.rpartition("-")[2]) if path.startswith("snapshots") else None
            if piece in range(1, 5):
                four.wait(30)
            result = transfer(objects, path, *rest, **options)
            done.extend([] if piece is None else [piece])
            return result

        return run

    for name in ("upload", "download"):
        monkeypatch.setattr(Log, name, meeting(getattr(Log, name)))
    a = island("a", ZEROS)
    a.push(noise(0, 1.0), noise(1, 1.0))
    a.diloco.finish()
    assert done[-1] == len(done) - 1 > 4
    b = island("b", ZEROS + 1)
    b.diloco.catch_up()
    assert same_bits(a.anchor, b.anchor)


def test_an_island_that_dies_in_every_upload_leaves_no_pile(island, folder, monkeypatch):
    upload, died = Log.upload, threading.Event()

    def dying(objects, path, body):
        if path.startswith("snapshots") and path.endswith("-1"):
            (folder / f"{path}#1").touch()
            died.set()
            raise StoreError("the island is dying")
        upload(objects, path, body)

    with monkeypatch.context() as patch:
        patch.setattr(Log, "upload", dying)
        for _ in range(3):
            (a := island("a")).diloco.catch_up()
            a.train(6)
            assert died.wait(30)
            leave(a), a.diloco._transport._session.snapshots.upload.join()
            died.clear()
            assert len(list(folder.glob("snapshots/*"))) == 2
    (folder / "updates/000000000001-ab#1").touch()
    (a := island("a", snapshot_every=1)).diloco.catch_up()
    for _ in range(3):
        a.train(3).finish()
    leave(a)
    assert not list(folder.rglob("*#*"))


@pytest.fixture
def spools(monkeypatch):
    """Each snapshot's file opens once this queue has None, or fails by an error from it."""
    answers, create = queue.Queue(), tempfile.TemporaryFile

    def opening(**options):
        if error := answers.get(timeout=30):
            raise error
        return create(**options)

    monkeypatch.setattr(tempfile, "TemporaryFile", opening)
    return answers


@pytest.mark.parametrize("delay", [0, 1])
def test_training_goes_on_beside_a_snapshot_and_the_next_commit_waits(
    island, folder, spools, delay
):
    a = island("a", outer=nesterov, fragment_sync_delay=delay).train(3)
    expected = a.saved("anchor")
    a.train(2)
    threading.Timer(0.3, spools.put, [None]).start()
    a.train(1).finish()
    for path in folder.glob("log/*"):
        path.unlink()
    reader = island("r", model=mlp(3), outer=nesterov, read_only=True, lease=0.1)
    with pytest.raises(FormatError, match="no snapshot leads past"):
        reader.diloco.catch_up()
    assert reader.diloco.round == 1 and same_bits(reader.weights(), expected)


def test_a_full_disk_on_one_rank_passes_the_snapshots_to_another_island(folder, spools, caplog):
    def ranks_of(name):
        link = partial(BucketTransport, Bucket(folder, min_islands=2, lease=1, snapshot_every=2))
        return in_group(2, lambda g, _: Site(link(RankGroup(g)), 0, name=name))

    def snapshots():
        return log.manifest() and log.snapshots()

    for answer in OSError(errno.ENOSPC, "the disk is full"), *20 * [None]:
        spools.put(answer)
    sites, log = ranks_of("a") + ranks_of("b"), Log(folder, None)
    together(*(lambda s=s: s.train(6).finish() for s in sites))
    assert "the disk is full" in caplog.text and not snapshots()
    wait_for(lambda: any(seat.lacks_room for seat in log.seats().values()))
    sites[2].diloco._transport._session.roster.look()
    together(*(lambda s=s: s.train(3).finish() for s in sites))
    leave(*sites)
    assert {snapshot.token[:8] for snapshot in snapshots()} == {tag("b").hex()}


@pytest.mark.parametrize("has_room", [True, False])
def test_late_steps_survive_a_copy_with_or_without_a_disk(island, monkeypatch, has_room):
    start, moves = torch.zeros(512, 512), [noise(seed, 1.0, (512, 512)) for seed in range(2)]
    a, b = (island(name, start, compressor="dense", snapshot_every=1) for name in "ab")
    a.push(start).diloco.finish()
    b.diloco.catch_up()
    for _ in range(3):  # The second snapshot deletes the updates that `b` has missed.
        a.push(moves[0]).diloco._transport.flush(Deadline("a", 0, 30))
    leave(a)
    if not has_room:
        monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    b.push(moves[1])
    assert b.reports[-1].healed == "copy"
    torch.testing.assert_close(b.anchor, -3 * moves[0] - moves[1])


def test_an_update_crosses_a_link_that_keeps_breaking(island, server):
    options = {"compressor": "dense", **on(server)}
    a, b = (island(name, torch.zeros(512, 512), min_islands=2, **options) for name in "ab")
    server.faults.cut_after = 2**17
    together(*(lambda s=s: s.push(noise(0, 1.0, (512, 512))) for s in (a, b)))
    assert a.diloco.round == 1 and same_bits(a.anchor, b.anchor)


@pytest.mark.parametrize(("missed", "kept"), [(1, True), (2, True), (3, False)])
def test_late_steps_count_within_the_bound(island, missed, kept):
    a, b = (island(name, ZEROS, compressor="dense", max_staleness=2) for name in "ab")
    b.diloco.catch_up()
    a.push(*missed * [noise(0, 1.0)])
    leave(a)
    b.push(noise(1, 1.0))
    assert b.diloco.round == missed + kept
    torch.testing.assert_close(b.anchor, -missed * noise(0, 1.0) - kept * noise(1, 1.0))
    assert same_bits(b.model["w"], b.anchor)


def test_an_update_that_was_taken_while_its_island_was_down_counts_once(island):
    moves = [noise(seed, 1e-2) for seed in range(2)]
    a, b = (island(name, ZEROS, min_islands=2) for name in "ab")
    together(lambda: a.push(ZEROS), lambda: b.push(ZEROS))
    threading.Timer(0.5, a.diloco.interrupt).start()
    with pytest.raises(WaitTimeoutError, match="interrupted while waiting for 'b'"):
        a.push(moves[0])
    saved = copy.deepcopy((a.model.state_dict(), a.diloco.state_dict()))
    b.push(moves[1])
    leave(a)
    again = island("a", ZEROS, min_islands=2)
    again.model.load_state_dict(saved[0])
    again.diloco.load_state_dict(saved[1])
    assert again.diloco.retry_round() and again.reports[-1].contributors == ("a", "b")
    total = again.residual + b.residual - 2 * again.anchor
    torch.testing.assert_close(total, moves[0] + moves[1])


def test_an_old_checkpoint_does_not_send_its_steps_again(island):
    a = island("a").train(5)
    saved = copy.deepcopy((a.model.state_dict(), a.diloco.state_dict()))
    leave(a.train(4))
    again = island("a")
    again.model.load_state_dict(saved[0])
    again.diloco.load_state_dict(saved[1])
    again.diloco.catch_up()
    assert same_bits(again.weights(), a.weights()) and not again.saved("residual").any()
    assert again.diloco.inner_steps == 0


def test_a_round_waits_for_a_live_island_and_not_for_a_dead_one(island):
    a, b = (island(name, grace=600, lease=0.5) for name in "ab")
    for site in (a, b):
        site.diloco.catch_up()
    together(lambda: a.train(3), lambda: time.sleep(1.5) or b.train(3))
    b.diloco._transport._session.roster._beat = lambda: None
    assert [report.contributors for report in a.train(3).reports] == [("a", "b"), ("a",)]


def test_a_late_island_does_not_close_the_next_round_by_itself(island):
    a, b = (island(name, ZEROS, compressor="dense") for name in "ab")
    b.diloco.catch_up()
    a.push(noise(0, 1.0))
    together(lambda: b.push(noise(1, 1.0)), lambda: time.sleep(0.3) or a.push(noise(2, 1.0)))
    assert [report.contributors for report in a.reports] == [("a",), ("a", "b")]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_stuck_island_does_not_hold_up_the_end_and_ends_with_the_same_weights(island, restarts):
    a, b, stuck = (island(name, min_islands=2, grace=0.2) for name in "abc")
    stuck.diloco.catch_up()
    train_all([a, b], 3)
    if restarts:
        stuck.diloco.catch_up()
        leave(stuck.train(1))
    else:
        stuck.train(1)
    together(a.finish, b.finish)
    leave(a, b)
    assert same_bits(a.weights(), stuck.finish().weights())


def test_an_island_that_is_too_slow_for_any_round_learns_to_take_fewer_steps(island):
    options = {"sync_every": 8, "balance_steps": True, "max_staleness": 0}
    fast, slow = island("a", **options), island("b", **options)
    slow.train(1)
    leave(fast.train(8))
    time.sleep(1)
    slow.train(7)
    assert not slow.reports and slow.diloco.round == 1
    assert slow.train(4).reports


def test_an_update_that_shows_late_costs_no_steps(island):
    a, b = (island(name, min_islands=2, grace=30, fragments=3) for name in "ab")
    train_all([a, b], 3)
    objects, until = b.diloco._transport._session.log, time.monotonic() + 0.5
    download = objects.download
    objects.download = lambda path, *a: download(path + "-" * (time.monotonic() < until), *a)
    train_all([a, b], 3)
    assert (
        len(b.reports) == 2 and b.diloco.state_dict()["unsent"] == a.diloco.state_dict()["unsent"]
    )


def test_a_store_that_misbehaves_costs_no_work(island, server):
    expected = in_group(3, lambda group, rank: Site(group, rank).train(18).finish())[0]
    sites = [island(name, min_islands=3, grace=30, **on(server)) for name in "abc"]
    server.faults = Faults(throttled=0.15, lost_answers=0.15, lag=0.1)
    train_all(sites, 9)
    server.faults.down = True
    threading.Timer(1.5, setattr, [server.faults, "down", False]).start()
    together(*(lambda site=site: site.train(9).finish() for site in sites))
    assert same_bits(expected.weights(), *(site.weights() for site in sites))


def test_an_outage_that_outlasts_max_wait_names_the_store(island, server):
    a = island("a", max_wait=0.5, **on(server)).train(3)
    server.faults.down = True
    with pytest.raises(WaitTimeoutError, match="waiting for the store: s3://bucket/run"):
        a.train(3)
    server.faults.down = False
    assert a.diloco.retry_round() and a.diloco.round == 2


def test_a_store_without_create_only_puts_is_refused(island, server):
    server.faults.ignores_conditions = True
    with pytest.raises(StoreError, match="create-only"):
        island("a", **on(server)).train(1)
    assert list(server.objects) == ["run/probe"]


def test_a_missing_bucket_and_a_plain_endpoint_are_refused_at_once(island, cloud, monkeypatch):
    with pytest.raises(StoreError, match="no such bucket"):
        island("a", url=f"{cloud.scheme}://missing/run").train(1)
    for name in ("AWS_ALLOW_HTTP", "AZURE_ALLOW_HTTP"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(StoreError, match="ALLOW_HTTP=true"):
        island("a", url=f"{cloud.scheme}://missing/run").train(1)


@pytest.mark.parametrize("harm", ["damaged", "foreign", "moved"])
@pytest.mark.parametrize("pattern", ["updates/000000000001-*", "log/000000000001-0"])
def test_a_bad_object_is_named_and_a_snapshot_leads_past_it(island, folder, pattern, harm, caplog):
    a, _ = pair(island, 9)
    path = next(folder.glob(pattern))
    if harm == "damaged":
        flip_a_bit(path)
    elif harm == "moved":
        shutil.copy(next(folder.glob(pattern.replace("1-", "2-"))), path)
    else:
        island("a", url=folder.with_name("other")).train(6)
        shutil.copy(next(folder.with_name("other").glob(pattern)), path)
    with pytest.raises(FormatError, match=f"{path.name} is damaged or foreign"):
        island("r", read_only=True).diloco.catch_up()
    c, caught_up = island("c"), threading.Event()

    def go_on():
        a.diloco.__enter__()
        while not caught_up.wait(0.05):
            a.train(3)
        a.finish()

    together(go_on, lambda: (c.diloco.catch_up(), caught_up.set(), c.finish()))
    assert same_bits(a.weights(), c.weights()) and path.name in caplog.text


def test_a_damaged_snapshot_is_passed_over(island, folder, caplog):
    a = island("a", snapshot_every=2)
    for _ in range(4):
        a.train(6).finish()
    flip_a_bit(newest := max(folder.glob("snapshots/*")))
    reader = island("r", model=mlp(3), read_only=True)
    reader.diloco.catch_up()
    assert same_bits(reader.weights(), a.weights()) and newest.name in caplog.text


def test_a_reader_writes_nothing(island, folder):
    with pytest.raises(StoreError, match="holds no run"):
        island("r", read_only=True).diloco.catch_up()
    pair(island, 3)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(RuntimeError, match="read_only"):
        island("r", read_only=True).train(3)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_another_run_and_a_bucket_that_has_lost_rounds_are_refused(island, folder):
    saved = island("a", url=folder.with_name("other")).train(6).diloco.state_dict()
    leave(own := island("a").train(6))
    (b := island("a")).diloco.load_state_dict(saved, as_newcomer=True)
    with pytest.raises(MismatchError, match="has trained in run"):
        b.train(1)
    (folder / "log/000000000001-0").unlink()
    (b := island("a", model=own.model)).diloco.load_state_dict(own.diloco.state_dict())
    with pytest.raises(MismatchError, match="has no record of"):
        b.train(1)


def test_a_run_moves_to_a_bucket_from_its_checkpoints(island):
    first, _ = in_group(2, lambda group, rank: Site(group, rank, name="ab"[rank]).train(6))
    (a := island("a", model=copy.deepcopy(first.model), min_islands=2)).diloco.load_state_dict(
        first.diloco.state_dict()
    )
    a.diloco.catch_up()
    b = island("b", min_islands=2)  # It has lost its checkpoint, and the log begins later.
    train_all([a, b], 3)
    assert a.reports[-1].contributors == ("a", "b") and b.diloco.round == 3
    assert same_bits(a.weights(), b.weights())


def test_the_later_of_two_islands_with_one_name_is_refused(island):
    first = island("a", min_islands=2, lease=0.2)
    first.diloco.catch_up()
    with pytest.raises(MismatchError, match="another running island has the name 'a'"):
        island("a", min_islands=2, lease=0.3).train(3)
    train_all([first, island("b", min_islands=2)], 3)
    assert first.diloco.round == 1


@pytest.mark.parametrize(
    "lost",
    [
        "log/00000000000[0-2]-0",
        "log/000000000005-0",
        "log/000000000006-0",
        "log/00000000000[56]-*",
        "log/*",
        "updates/*",
        "log/00000000000[0-2]-0 latest",
        "log/00000000000[0-2]-0 latest islands/*",
        "log/000000000005-0 islands/0 snapshots/*",
        "log/* islands/* latest",
        "log/* islands/* latest offers/* updates/*",
        "run",
        "run log/00000000000[0-2]-0",
        "run log/* islands/*",
    ],
)
def test_whatever_is_deleted_a_path_keeps_one_history(island, folder, lost):
    """The run has finished once after round 6, and has taken a seventh."""
    a = island("a", snapshot_every=2)
    for _ in range(3):
        a.train(6).finish()
    leave(a.train(3))
    for pattern in lost.split():
        for path in folder.glob(pattern):
            path.unlink()
    records = set(folder.glob("log/*"))
    for name, read_only in ("r", True), ("b", False), ("a", False), ("a", False):
        site = island(name, read_only=read_only, max_wait=0.4, lease=0.1)
        try:
            site.diloco.catch_up()
        except DiLoCoError:
            assert not lost.endswith("[0-2]-0") or "run" in lost  # A snapshot leads past those.
        else:
            assert site.diloco.round == 7 and same_bits(site.weights(), a.weights())
        leave(site)
    assert set(folder.glob("log/*")) == records


def test_a_deleted_list_of_snapshots_does_not_keep_out_an_island_that_is_needed(island, folder):
    a, b = (island(name, min_islands=2, snapshot_every=2) for name in "ab")
    together(*(lambda site=site: site.train(12).finish() for site in (a, b)))
    together(*(lambda site=site: site.train(3).finish() for site in (a, b)))
    leave(b)
    for path in (folder / "latest", *folder.glob("updates/*")):
        path.unlink()
    a, c = train_all([a, island("c", min_islands=2, max_wait=10)], 3)
    assert c.reports[0].contributors == ("a", "c") and same_bits(a.weights(), c.weights())


def test_a_damaged_seat_does_not_hide_the_later_ones(island, folder):
    for name in "ab":
        (early := island(name)).diloco.catch_up()
        leave(early)
    flip_a_bit(folder / "islands/1")
    sites = [island(name, grace=30) for name in "ac"]
    for site in sites:
        site.diloco.catch_up()
    together(lambda: sites[0].train(3), lambda: time.sleep(0.3) or sites[1].train(3))
    assert sites[0].reports[0].contributors == ("a", "c")


def test_a_reader_outwaits_a_record_that_shows_late(island, folder):
    a, _ = pair(island, 9)
    path, reader = folder / "log/000000000001-0", island("r", read_only=True, lease=30)
    threading.Timer(0.3, path.rename(folder / "hidden").rename, [path]).start()
    reader.diloco.catch_up()
    assert same_bits(reader.weights(), a.weights())


def test_a_paused_island_does_not_write_again_a_record_that_has_expired(island, folder):
    a, paused = island("a", snapshot_every=2), island("b")
    paused.diloco.catch_up()
    for _ in range(3):
        a.train(6).diloco._transport.flush(Deadline("a", 0, 30))
    leave(a)
    for path in (*folder.glob("log/00000000000[0-2]-0"), *folder.glob("islands/*")):
        path.unlink()
    paused.train(3)
    assert paused.diloco.round == 6 and not (folder / "log/000000000000-0").exists()


@pytest.mark.parametrize(
    ("ending", "name", "seed", "cause"),
    [
        (Site.finish, "a", 0, "a run that 'a' has finished"),
        (Site.finish, "b", 7, "a run that began with other weights"),
        (id, "a", 7, "a run that began with other weights"),
    ],
)
def test_a_used_path_refuses_a_new_experiment(island, folder, ending, name, seed, cause):
    ending(old := island("a").train(9))
    leave(old)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(MismatchError, match=cause):
        island(name, model=mlp(seed)).diloco.catch_up()
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_on_a_new_path_the_most_trained_state_wins_whoever_comes_first(island):
    def history(group, rank):
        site = Site(group, rank, name="ab"[rank]).train(3)
        early = copy.deepcopy((site.model, site.diloco.state_dict()))
        site.train(3)
        return (site.model, site.diloco.state_dict()) if rank else early

    sites = [island("c", model=mlp(9), min_islands=3)]
    sites[0].diloco.catch_up()
    for name, (model, state) in zip("ab", in_group(2, history), strict=True):
        sites.append(site := island(name, model=model, min_islands=3))
        site.diloco.load_state_dict(state)
        site.diloco.catch_up()
    together(*(lambda site=site: site.train(3).finish() for site in sites))
    assert [site.diloco.round for site in sites] == [3, 3, 3]
    assert same_bits(*(site.weights() for site in sites))
    assert {site.diloco.run_id for site in sites} == {state["ledger"][1]}


@pytest.mark.parametrize("lost", [[], ["log/000000000000-0"]])
def test_a_bucket_of_version_3_opens_and_goes_on(island, folder, lost):
    """An empty site made the path. Then 'a' brought two rounds to it, and took two more."""
    shutil.copytree(GOLDEN / "bucket-v3", folder)
    for path in lost:
        (folder / path).unlink()
    options = {"start": torch.zeros(8, 8), "compressor": "dense", "key": bytes(range(32))}
    (site := island("b", **options)).diloco.catch_up()
    assert (site.diloco.round, site.diloco.run_id) == (4, "03d06578f5a1f60e")
    assert site.anchor.eq(-15).all()
    leave(site.push(torch.full((8, 8), 16.0)))
    (reader := island("r", read_only=True, **options)).diloco.catch_up()
    assert reader.diloco.round == 5 and reader.anchor.eq(-31).all()


def test_the_ranks_of_a_newcomer_keep_in_step_past_lost_objects(folder):
    def ranks_of(name, seed):
        link = partial(BucketTransport, Bucket(folder, min_islands=2, lease=1))
        return in_group(2, lambda g, _: Site(link(RankGroup(g)), 0, name=name, model=mlp(seed)))

    a, b = (ranks_of(name, 0) for name in "ab")
    train_all(a + b, 9)
    leave(*b)
    for path in (*folder.glob("log/00000000000[01]-*"), *folder.glob("islands/*")):
        path.unlink()
    c = ranks_of("c", 5)
    wait_for(lambda: list(folder.glob("islands/*")))
    together(*(lambda s=s: s.diloco.catch_up() or s.train(3).finish() for s in a + c))
    leave(*a, *c)
    assert c[1].reports[0].contributors == ("a", "c") and c[1].diloco.round == 4
    assert same_bits(*(site.weights() for site in a + c))


def test_a_site_that_hangs_does_not_keep_its_replacement_from_a_snapshot(island):
    options = {"min_islands": 2, "lease": 0.3, "max_wait": 10}
    _, b = train_all([island(name, **options) for name in "ab"], 3)
    b, c = train_all([b, island("c", model=mlp(5), **options)], 3)
    assert b.reports[-1].contributors == ("b", "c") and same_bits(b.weights(), c.weights())


@pytest.mark.parametrize(("grace", "counts"), [(30, True), (0, False)])
def test_a_site_on_a_slow_link_is_waited_for_or_is_told_why_not(island, monkeypatch, grace, counts):
    fast, done, upload = island("a", grace=grace), threading.Event(), Log.upload
    slow = island("b", grace=grace, max_wait=20 if counts else 1)

    def slowly(log, path, body):
        if threading.current_thread().name == "slow" and path.startswith("updates"):
            late_by = fast.diloco.round + 2
            for _ in range(50):  # It ends sooner if the round is closed without it.
                time.sleep(0.01 * (fast.diloco.round < late_by))
        upload(log, path, body)

    def hurry():
        while not done.wait(0.02):
            fast.train(3)

    def dawdle():
        threading.current_thread().name = "slow"
        with nullcontext() if counts else pytest.raises(WaitTimeoutError, match="raise grace"):
            slow.train(3)
        leave(slow), done.set()

    monkeypatch.setattr(Log, "upload", slowly)
    fast.train(6)
    together(hurry, dawdle, timeout=30)
    assert any("b" in report.contributors for report in fast.reports) == counts


def test_a_site_that_hangs_while_it_beats_stops_neither_a_round_nor_the_end(island):
    island("a", lease=0.3).train(3)
    healthy = island("b", grace=0.05, lease=0.3, max_wait=20).train(6).finish()
    assert [report.contributors for report in healthy.reports] == [("b",), ("b",)]


@pytest.mark.parametrize("first_leaves", [False, True])
def test_a_namesake_is_refused_at_its_first_round(island, first_leaves):
    first, second = (island("a", lease=2) for _ in range(2))
    second.index = 1
    for site in (first, second):
        site.diloco.catch_up()
    first.train(3)
    if first_leaves:
        leave(first)
    with pytest.raises(MismatchError, match="another running island has the name 'a'"):
        second.train(3)


def test_a_namesake_that_comes_first_to_a_round_does_not_oust_the_running_island(island, caplog):
    running = island("a", lease=1).train(3)
    (intruder := island("a", lease=1)).index = 1
    intruder.train(3)
    running.train(6)
    with pytest.raises(MismatchError, match="another running island has the name 'a'"):
        intruder.train(3)
    leave(intruder)
    assert running.train(3).reports[-1].round == 4 and "second process" in caplog.text


def test_an_island_whose_namesake_has_taken_over_is_refused(island):
    paused = island("a", lease=60).train(3)
    (successor := island("a", lease=60)).index = 1
    leave(successor.train(15))
    with pytest.raises(MismatchError, match="another running island has the name 'a'"):
        paused.train(3)


def test_other_frozen_weights_are_refused(island):
    models = [mlp(seed) for seed in range(2)]
    for model in models:
        model[0].requires_grad_(False)
    island("a", model=models[0]).train(1)
    with pytest.raises(MismatchError, match="frozen parameters"):
        island("b", model=models[1]).train(1)


@pytest.mark.parametrize(
    "options", [{"min_islands": 0}, {"grace": -1}, {"lease": 0}, {"snapshot_every": 1.5}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Bucket("run", **{"min_islands": 1} | options)


def test_a_bucket_that_is_written_needs_min_islands():
    with pytest.raises(ValueError, match="needs min_islands"):
        Bucket("run")
    assert Bucket("run", read_only=True).read_only


def test_an_island_needs_a_name(folder):
    with pytest.raises(ValueError, match="lasting name"):
        Site(Bucket(folder, min_islands=1), 0)
