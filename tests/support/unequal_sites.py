"""One of the processes in test_unequal_sites.py, which form sites of different sizes in turn."""

import copy
import os
import shutil
import signal
from functools import reduce
from operator import or_
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from diloco_sparse import Bucket, FormatError, MismatchError, SparseDiLoCo, Visible, shards
from diloco_sparse.compress import chunks
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport.base import Alone
from diloco_sparse.transport.bucket_rounds import BucketTransport
from tests.support.golden import GOLDEN, fingerprint, result_of
from tests.support.islands import flat, nesterov, same_bits
from tests.support.pinned_runs import pattern
from tests.training.outputs import wait_for

SHAPES = {"wide": (197, 67), "narrow": (130, 5), "vector": (301,), "lone": (1,), "cube": (2, 3, 5)}
"""Shards are uneven or empty, and begin within chunks and within groups of the dither."""
PLACEMENTS = {"rows": [Shard(0)], "columns": [Shard(-1)], "hsdp": [Replicate(), Shard(0)]}


class Site:
    """Some of the processes, as one island whose gradients are dictated."""

    def __init__(self, url, name, mesh, kind="rows", outer=None, shapes=SHAPES, **options):
        self.name, self.mesh, self.kind, self.reports = name, mesh, kind, []
        self.drift = options.pop("drift", len(name))
        start, frozen = options.pop("start", "start"), options.pop("frozen", "frozen")
        made = [{n: pattern(f"{start} {n}", 2**-4, s) for n, s in shapes.items()} for _ in "ab"]
        self.model = nn.ModuleList(
            nn.ParameterDict({n: self.place(t) for n, t in each.items()}) for each in made
        )
        base = self.place(pattern(frozen, 1, (7, 3)).bfloat16())
        self.model[0]["frozen"] = nn.Parameter(base, requires_grad=False)
        self.model[0].register_buffer("seen", torch.zeros(3))
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.inner = options.pop("inner", torch.optim.SGD)(self.trained, 2**-10, foreach=False)
        link = {"min_islands": options.pop("sites", 1), "grace": options.pop("grace", 60)}
        link |= {"snapshot_every": options.pop("snapshot_every", 500), "lease": 8}
        link["read_only"] = options.pop("read_only", False)
        link["island_group"] = mesh.get_group() if kind == "ddp" else None
        bucket = Bucket(url, **link) if isinstance(url, Path) else url
        if kind == "hsdp":  # torch names a new group by a count that differs among the six.
            bucket = BucketTransport(bucket, RankGroup(dist.group.WORLD))
        fragments = list(self.model) if options.pop("split", False) else [self.model]
        arguments = bucket, fragments, self.inner, outer and outer(self.trained), 2 * len(fragments)
        options |= {"name": name, "on_round": self.reports.append, "max_wait": 60}
        self.diloco = SparseDiLoCo(*arguments, **options).__enter__()

    def place(self, tensor):
        if self.mesh is None or self.kind == "ddp":
            return tensor
        return distribute_tensor(tensor, self.mesh, PLACEMENTS[self.kind], src_data_rank=None)

    def gradient(self, step, index):
        """Each site has its own loud rows."""
        shape = self.trained[index].shape
        loudness = 8 ** pattern(f"{self.name} {index}", 2, shape[:1]).round()
        noise = pattern(f"{self.name} {step} {index}", 1, shape) + pattern(str(index), 1, shape)
        return noise * loudness.view(-1, *[1] * (len(shape) - 1)) / 64

    def train(self, steps, first=0):
        for step in range(first, first + steps):
            for index, parameter in enumerate(self.trained):
                parameter.grad = self.place(self.gradient(step, index))
            self.model[0].seen += self.drift
            self.inner.step()
        return self

    def finish(self):
        self.diloco.finish()
        return self.leave()

    def leave(self):
        self.diloco.__exit__(RuntimeError)
        return self

    def caught_up(self):
        self.diloco.catch_up()
        return self

    def weights(self):
        return flat([*map(shards.whole, self.trained), self.model[0].seen])

    def save(self):
        """This rank's state, and the whole model."""
        return copy.deepcopy((self.diloco.state_dict(), [*map(shards.whole, self.trained)]))

    def load(self, saved):
        """Take what each rank of an earlier site has saved."""
        states, (weights, *_) = zip(*saved, strict=True)
        for parameter, whole in zip(self.trained, weights, strict=True):
            parameter.detach().copy_(self.place(whole))
        assert self.diloco.load_state_dict(reduce(or_, states))
        return self

    def state(self):
        state = self.diloco.state_dict()
        return next((part for key, part in state.items() if key[4:].isdigit()), state)


def gathered(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


class World:
    """Six processes. Under "ddp" a site's ranks hold copies, and otherwise DTensors."""

    def __init__(self, index, folder):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=6)
        self.index, self.folder, self.paths = index, Path(folder), 0
        self.meshes = {"1": None, "6": DeviceMesh("cpu", [[0, 1, 2], [3, 4, 5]])}
        self.meshes |= {"2": DeviceMesh("cpu", [1, 2]), "3": DeviceMesh("cpu", [3, 4, 5])}

    def path(self):
        self.paths += 1
        return self.folder / str(self.paths)

    def size(self):
        return "122333"[self.index]

    def site(self, url, name=None, **options):
        """This process's site, of those with one, two and three ranks."""
        size = self.size()
        kind = options.pop("kinds", {}).get(size, "rows")
        return Site(url, name or "abc"[: int(size)], self.meshes[size], kind, **options)


def sites_end_with_equal_bits(world):
    cases = [
        {"inner": torch.optim.Adam},
        {"inner": torch.optim.Adam, "shapes": {"flat": (20_011,)}},  # As ZeRO-3 would cut it.
        {"inner": torch.optim.Adam, "kinds": {"3": "ddp"}, "split": True, "fragment_sync_delay": 1},
        {"outer": nesterov, "kinds": {"2": "ddp", "3": "ddp"}, "compressor": "pulse"},
        {"outer": nesterov, "compressor": Visible(max_bytes=6000), "kinds": {"2": "ddp"}},
    ]
    for options in cases:
        site = world.site(url := world.path(), sites=3, **options).train(5).finish()
        reader = world.site(url, read_only=True, **options).caught_up()
        assert same_bits(*gathered(site.weights()), reader.weights()), options
        assert [path.name[:12] for path in url.glob("snapshots/*-0-0")] == [f"{1:012}"]
        assert {(r.healed, len(r.contributors)) for r in site.reports} == {(None, 3)}, options


def the_sharding_does_not_show_in_a_dense_run(world):
    options = {"compressor": "dense", "outer": nesterov, "sites": 3}
    mixed, url = world.site(world.path(), **options).train(6).finish().weights(), world.path()
    if world.index in (0, 1, 3):
        lone = Site(url, "abc"[: int(world.size())], None, **options)
        assert same_bits(lone.train(6).finish().weights(), mixed)


def statistics_reach_the_rows_that_they_are_of(world):
    shapes = {"wide": SHAPES["wide"]}
    url, options = world.path(), {"shapes": shapes, "inner": torch.optim.Adam}
    site = world.site(url, sites=3, snapshot_every=3, **options).train(6).finish()

    def told(site):
        pairs, levels = site.state()["outer"][0]["statistics"]
        return torch.tensor(pairs), torch.stack([each.view(2, -1) for _, each, _ in levels])

    def check(site):
        pairs, levels = zip(*gathered(told(site)), strict=True)
        assert len(levels[0].unique()) > 4
        for ranks in (slice(1, 3), slice(3, 6)):
            assert torch.equal(torch.cat(levels[ranks], 2), levels[0])
        return pairs

    pairs = check(site)
    assert pairs[0].all() and torch.equal(sum(pairs[1:3]), pairs[0])
    assert torch.equal(sum(pairs[3:]), pairs[0])
    check(world.site(url, read_only=True, start="other", **options).caught_up())


def any_site_joins_by_a_snapshot(world):
    for founder, kinds in ("3", {}), ("2", {"2": "ddp"}), ("1", {"3": "ddp"}):
        url, options = world.path(), {"outer": nesterov, "split": True, "kinds": kinds}
        is_founder = world.size() == founder
        if is_founder:
            site = world.site(url, snapshot_every=3, **options).train(9).finish()
        weights = next(filter(torch.is_tensor, gathered(is_founder and site.weights())))
        reader = world.site(url, read_only=True, start="other", **options).caught_up()
        assert same_bits(reader.weights(), weights)
        with pytest.raises(MismatchError, match="frozen parameters"):
            world.site(url, read_only=True, frozen="other", **options).caught_up()
        site = Site(url, "hsdp", world.meshes["6"], "hsdp", nesterov, split=True).caught_up()
        assert same_bits(site.weights(), weights)
        weights = site.train(4).finish().weights()
        reader = world.site(url, read_only=True, **options).caught_up()
        assert same_bits(reader.weights(), weights)


PLAIN = {"outer": lambda parameters: torch.optim.SGD(parameters, 1.0), "name": "a"}


def a_site_comes_back_with_other_ranks_and_loses_nothing(world):
    """The anchor less the residual has moved by all steps, wherever in a round each life ended."""
    url, saved, done = world.path(), None, 0
    waiting, copies = {"sites": 2, "fragment_sync_delay": 1}, {"kinds": {"3": "ddp"}}
    lives = ("2", 5, {}), ("3", 3, copies), ("2", 1, waiting), ("1", 2, {}), ("3", 3, {})
    for size, steps, options in lives:
        if own := world.size() == size:
            site = world.site(url, start="other" if saved else "start", **PLAIN, **options)
            own = (site.load(saved) if saved else site).train(steps, done).save()
            assert bool(site.leave().state()["in_flight"]) == (options is waiting)
        saved, done = list(filter(None, gathered(own))), done + steps
    if world.index == 0:
        site = world.site(url, **PLAIN)
        start = site.weights()[:-3]
        with pytest.raises(MismatchError, match="3 ranks, not 1: merge all"):
            site.load(saved[:2])
        for shapes in SHAPES | {"wide": (67, 197)}, SHAPES | {"wide": (198, 67)}, {"lone": (1,)}:
            other = world.site(url, shapes=shapes, **PLAIN).diloco
            with pytest.raises(FormatError, match=r"does not hold rows|malformed"):
                other.load_state_dict(reduce(or_, (state for state, _ in saved)))
        residual = flat(site.load(saved).caught_up().state()["residual"].values())
        moved = sum(flat(site.gradient(s, i) for i in range(10)) for s in range(done)) * 2**-10
        assert site.diloco.round == 7 and residual.norm() > moved.norm() / 100
        torch.testing.assert_close(site.weights()[:-3] - residual, start - moved, rtol=0, atol=1e-6)


def an_update_that_was_taken_is_not_sent_again_by_other_ranks(world):
    url, options = world.path(), {"fragment_sync_delay": 1, "drift": 0, **PLAIN}
    if own := world.size() == "2":
        own = (site := world.site(url, **options).train(3)).save()
        assert site.state()["in_flight"]
        wait_for(lambda: len([*url.glob("log/*-0")]) == 2)
        site.leave()
    saved = list(filter(None, gathered(own)))
    if world.size() == "3":
        taken = world.site(url, read_only=True, **options).caught_up().weights()
        assert same_bits(world.site(url, **options).load(saved).finish().weights(), taken)


def a_site_that_lags_keeps_its_residual_through_anothers_snapshot(world):
    url = world.path()
    site = world.site(url, sites=3, snapshot_every=1).train(2)
    residual = flat(site.state()["residual"].values()).clone()
    site.leave(), dist.barrier()
    if world.size() == "2":
        other = world.site(url, "other", snapshot_every=1, grace=0)
        for _ in range(3):
            other.caught_up().train(2).diloco.finish()
        other.leave()
    dist.barrier()
    site.diloco.__enter__()
    assert site.caught_up().leave().diloco.round == 4 and not list(url.glob("updates/*001-*"))
    assert residual.any() and same_bits(flat(site.state()["residual"].values()), residual)


def what_must_pair_ranks_says_so(world):
    cases = [
        ("mean depends on the chunks", {"compressor": "topk"}),
        ("outer optimizer may round", {"outer": torch.optim.Adam}),
        ("began with ranks that pair|sharded by rows", {"kinds": {"2": "columns", "3": "columns"}}),
    ]
    for cause, options in cases:
        url = world.path()
        if world.size() == "2":
            world.site(url, **options).train(2).finish()
        dist.barrier()
        if world.size() == "2":
            assert world.site(url, "other", **options).caught_up().leave().diloco.round == 1
        else:
            with pytest.raises(MismatchError, match=f"same ranks and sharding, as .*({cause})"):
                world.site(url, **options).caught_up()


def a_paired_run_moves_to_a_bucket_that_any_site_can_join(world):
    url, weights = world.path(), None
    if world.size() == "2":
        paired = world.site(Alone(RankGroup(world.meshes["2"].get_group())), drift=0).train(4)
        site = world.site(url, drift=0)
        site.diloco.load_state_dict(paired.leave().diloco.state_dict(), as_newcomer=True)
        weights = site.train(2).finish().weights()
    weights = gathered(weights)[1]
    assert same_bits(world.site(url, read_only=True).caught_up().weights(), weights)


def stored_runs_go_on(world):
    """One bucket has two ranks that pair, with their state. The other has the sites 1, 2 and 3."""
    paired, mixed = world.path(), world.path()
    if world.index == 0:
        shutil.copytree(GOLDEN / "bucket-v3-paired", paired)
        shutil.copytree(GOLDEN / "bucket-v3-unequal", mixed)
    dist.barrier()
    options = {"shapes": {"narrow": (13, 5), "lone": (1,)}}
    for start in ("start", "other"):
        reader = world.site(mixed, read_only=True, start=start, **options).caught_up()
        assert fingerprint(reader.weights()) == result_of("bucket-v3-unequal")
    if world.size() != "2":
        with pytest.raises(MismatchError, match="began with ranks that pair"):
            world.site(paired, **options).caught_up()
        return
    state = torch.load(GOLDEN / "state-v4-ranks.pt", weights_only=True)
    for url in (paired, world.folder / "moved"):
        site = world.site(url, **options)
        site.diloco.load_state_dict(state, as_newcomer=True)
        assert site.caught_up().diloco.round == 2 + (url == paired)
        assert url != paired or fingerprint(site.weights()) == result_of("bucket-v3-paired")
        weights = site.train(2).finish().weights()
        assert same_bits(world.site(url, "new", **options).caught_up().leave().weights(), weights)


def life(folder, name, rank, size, steps, killed_after=None):
    """A rank of a site that has a world of its own, and goes on from its checkpoint if any."""
    chunks.CHUNK = 4096
    dist.init_process_group("gloo", f"file://{folder}/{name}{size}", rank=rank, world_size=size)
    mesh = DeviceMesh("cpu", list(range(size))) if size > 1 else None
    options = {"sites": 2, "inner": torch.optim.Adam, "fragment_sync_delay": 1}
    site = Site(folder / "bucket", name, mesh, **options)
    if saved := sorted(folder.glob(f"{name}-*.pt")):
        site.load(map(torch.load, saved))
    site.train(steps)
    if killed_after:
        torch.save(site.save(), folder / f"{name}-{rank}.pt")
        site.train(killed_after, steps), dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    contributors = [report.contributors for report in site.finish().reports]
    torch.save((site.weights(), contributors), folder / f"end-{name}-{rank}")
    dist.barrier()
    os._exit(0)


def run(index, folder, scenario):
    chunks.CHUNK = 4096  # A small matrix then has several chunks.
    globals()[scenario](World(index, folder))
    dist.barrier()
    os._exit(0)
