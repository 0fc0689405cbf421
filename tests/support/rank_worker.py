"""One rank of the islands in test_ranks.py. Each scenario asserts, or leaves its result on disk."""

import json
import logging
import os
import signal
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

from diloco_sparse import Follower, MismatchError, Publisher, SparseDiLoCo, Visible, shards
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport.base import Alone
from tests.support.islands import Site, flat, mlp, nesterov, same_bits

CONFIG = LlamaConfig(
    vocab_size=101,  # Two ranks get uneven shards.
    hidden_size=64,
    intermediate_size=129,
    num_hidden_layers=2,
    num_attention_heads=2,
    tie_word_embeddings=True,
)


def build_model(seed=0):
    torch.manual_seed(seed)
    model = LlamaForCausalLM(CONFIG)
    model.temperature = torch.nn.Parameter(torch.ones(1))  # The second rank's shard is empty.
    model.register_forward_hook(lambda m, _, out: out.loss + (m.temperature - 2).square().sum())
    return model


def tokens(seed):
    starts = torch.randint(101, (4, 1), generator=torch.Generator().manual_seed(seed))
    return (starts + 3 * torch.arange(12)) % 101


class Rank:
    def __init__(self, peers, mesh, kind, index, seed=0, outer=None, **options):
        self.plain, self.index, self.steps, self.reports = build_model(seed), index, 0, []
        if kind == "fsdp":
            for module in (*self.plain.model.layers, self.plain):
                fully_shard(module, mesh=mesh)
            self.model = self.plain
        else:
            self.model = torch.nn.parallel.DistributedDataParallel(
                self.plain, process_group=mesh.get_group()
            )
        self.inner = torch.optim.AdamW(self.model.parameters(), 3e-3)
        outer = outer and outer(self.model.parameters())
        self.diloco = SparseDiLoCo(
            peers, [self.model], self.inner, outer, 3, on_round=self.reports.append, **options
        ).__enter__()

    def train(self, steps, evaluate=False):
        for _ in range(steps):
            batch = tokens(1000 * self.index + self.steps)
            self.model(batch, labels=batch).backward()
            self.steps += 1
            if evaluate and self.steps % 3 == 0:  # FSDP2 then keeps whole, stale parameters.
                self.loss()
            self.inner.step()
            self.inner.zero_grad()
        return self

    @torch.no_grad()
    def loss(self):
        return self.plain(tokens(-1), labels=tokens(-1)).item()

    def weights(self):
        tensors = self.plain.state_dict()
        return {
            k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone()
            for k, v in tensors.items()
        }

    def flat(self):
        return torch.cat([tensor.flatten() for tensor in self.weights().values()])

    def state(self):
        model, inner = get_state_dict(self.model, self.inner)
        return {"model": model, "inner": inner}

    def load(self, state):
        options = {"model_state_dict": state["model"], "optim_state_dict": state["inner"]}
        set_state_dict(self.model, self.inner, **options)


def assert_same_everywhere(flat):
    everyone = [torch.empty_like(flat) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, flat)
    assert same_bits(*everyone) and flat.isfinite().all()


def in_one_world(index, folder):
    """Four ranks of one process group: two islands of two, with no torchft."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("islands", "ranks"))
    peers, own, island = mesh["islands"].get_group(), mesh["ranks"], index // 2

    def build(kind, **options):
        return Rank(peers, own, kind, index, **options)

    dense = [build(kind, compressor="dense", outer=nesterov).train(6) for kind in ("fsdp", "ddp")]
    torch.testing.assert_close(dense[0].flat(), dense[1].flat(), rtol=0, atol=2e-4)
    for rank in dense:  # An island's update crosses the link once.
        dist.all_reduce(sent := torch.tensor(rank.reports[-1].bytes_sent), group=own.get_group())
        assert 1 < sent / (4 * sum(p.numel() for p in rank.plain.parameters())) < 1.01

    # Shards are flattened in other blocks than whole tensors, so the own step is only near.
    start = flat(build_model().state_dict().values())
    sharded, whole = (build(k, compressor="dense").train(6).flat() - start for k in ("fsdp", "ddp"))
    assert (sharded - whole).norm() < 0.2 * whole.norm()  # The plain mean is off by more.

    for kind in ("fsdp", "ddp"):  # A budget is the whole island's.
        rank = build(kind, compressor=Visible(max_bytes=4000)).train(12)
        sent = torch.tensor([report.bytes_sent for report in rank.reports])
        dist.all_reduce(sent, group=own.get_group())
        assert 2000 < sent.max() <= 4000
        assert_same_everywhere(rank.flat())

    for kind in ("fsdp", "ddp"):
        url, checkpoint = Path(folder, kind), Path(folder, f"{kind}-{island}")
        rank = build(kind, seed=island, fragment_sync_delay=1)
        start = rank.loss()
        rank.diloco.publish_to(Publisher(url))
        with rank.train(6).diloco.shared_weights():
            assert_same_everywhere(shared := rank.flat())
        assert rank.reports[0].healed == ("copy" if island else None)
        local = rank.train(2).flat()
        with rank.diloco.shared_weights():
            assert same_bits(rank.flat(), shared) and rank.loss() < start
        assert same_bits(rank.flat(), local)

        options = {"checkpoint_id": checkpoint, "process_group": own.get_group()}
        dcp.save(rank.state() | {"diloco": rank.diloco}, **options)
        rank.train(8, evaluate=True).diloco.finish()
        assert_same_everywhere(rank.flat())
        assert rank.loss() < 0.8 * start

        resumed = build(kind, fragment_sync_delay=1)
        resumed.diloco.__exit__(None)  # get_state_dict steps an optimizer that has no state yet.
        dcp.load(state := resumed.state() | {"diloco": resumed.diloco}, **options)
        resumed.load(state)
        resumed.diloco.__enter__()
        resumed.steps = 8
        resumed.train(8).diloco.finish()
        assert same_bits(resumed.flat(), rank.flat())

        dist.barrier()
        assert Follower(url, served := build_model(9).bfloat16()).update().step == 6
        for name, tensor in rank.weights().items():
            assert same_bits(served.state_dict()[name], tensor.bfloat16())

        rank.inner.step()  # Before it, a change to the weights would count as a new start.
        if index == 3:  # One rank's trouble makes its whole island sit out.
            weights = (w.local for w in rank.diloco._shared.params.values())
            max(weights, key=torch.numel).fill_(torch.nan)
        for _ in range(2):
            rank.inner.step()
        assert rank.reports[-1].contributors == ("0",)
        rank.train(3).diloco.finish()
        assert_same_everywhere(rank.flat())

    # The root lies in no fragment, and keeps whole parameters after an evaluation.
    fully_shard(root := mlp(), mesh=own)
    site = Site(peers, index, model=root, fragments=3, compressor="dense").train(10)
    with torch.no_grad():
        root(inputs := torch.ones(1, 64))
        site.finish()
        assert_same_everywhere(root(inputs))

    with pytest.raises(MismatchError, match=r"shape of .* as \[Shard"):
        build("ddp" if island else "fsdp").train(3)
    with pytest.raises(ValueError, match="one rank of each island"):
        Rank(dist.group.WORLD, own, "fsdp", index)
    dist.barrier()
    os._exit(0)


def with_copies(index, folder):
    """Two islands of two ranks that hold copies of one weight: under HSDP, and under TP."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("islands", "copies", "shards"))
    peers, own, island = mesh["islands"].get_group(), mesh["copies"].get_group(), index // 2

    def build(layout, seed=0, **options):
        model = mlp(seed, width=128)
        if layout == "hsdp":
            fully_shard(model, mesh=mesh["copies", "shards"])
        else:  # The second bias is replicated, and the last layer is made of plain tensors.
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(model, mesh["copies"], plan)
        site = Site(peers, index if layout == "hsdp" else island, model=model, **options)
        site.inner.param_groups[0]["foreach"] = False
        return site

    def whole(site):
        return flat(shards.whole(parameter) for parameter in site.model.parameters())

    for layout in ("hsdp", "tp"):
        budget, overlap = (
            {"compressor": Visible(max_bytes=3000)},
            {"fragment_sync_delay": 1, "max_staleness": 0},
        )
        for options in ({"outer": nesterov}, budget, overlap):
            site = build(layout, seed=island, **options)
            assert_same_everywhere(shared := whole(site.train(12)))
            local = whole(site.train(2))
            with site.diloco.shared_weights():
                assert same_bits(whole(site), shared)
            assert same_bits(whole(site), local)
            assert_same_everywhere(whole(site.finish()))

        dense = {"compressor": "dense", "outer": nesterov}
        site = build(layout, **dense).train(6)
        dist.all_reduce(sent := torch.tensor(site.reports[-1].bytes_sent), group=own)
        assert 1 < sent / (4 * len(whole(site))) < 1.01  # Each weight crosses the link once.

        state = site.diloco.state_dict()  # In version 1, every rank has state for its copies.
        part, names = state[f"rank{index % 2}"], dict(site.model.named_parameters())
        assert part["anchor"].keys() < names.keys()
        part["anchor"] = {name: shards.local(tensor).clone() for name, tensor in names.items()}
        part |= {"version": 1, "ledger": part["ledger"][0], "missed": 0}
        site.diloco.load_state_dict(state)
        assert same_bits(whole(site.train(3)), whole(build(layout, **dense).train(9)))

        if index == 3:  # Garbage on one rank makes its whole island sit out.
            for parameter in site.model.parameters():
                shards.local(parameter).mul_(1000)
        assert site.train(3).reports[-1].contributors == ("0",)
        assert_same_everywhere(whole(site))

    for original in (False, True):
        wrapped = FSDP1(mlp(), own, device_id=torch.device("cpu"), use_orig_params=original)
        with pytest.raises(ValueError, match=r"FSDP1.*fully_shard"):
            Site(peers, index, model=wrapped)
    dist.barrier()
    os._exit(0)


def publishing(index, folder):
    """One island of four ranks gives the bytes of a model that holds the shared weights."""
    import peft

    dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def fsdp(mesh=mesh):
        return fully_shard(build_model(), mesh=mesh)

    def with_tp():
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return fully_shard(parallelize_module(mlp(), mesh["tensor"], plan), mesh=mesh["data"])

    def with_lora():
        config = peft.LoraConfig(r=3, target_modules=["0"], init_lora_weights=False)
        torch.manual_seed(0)
        return peft.get_peft_model(mlp(), config)

    everyone = init_device_mesh("cpu", (4,))
    cases = [(fsdp(everyone), {}), (fsdp(), {"dtype": torch.float8_e4m3fn}), (with_tp(), {})]
    cases += [(fsdp(), {"keep_dtype": ["*norm*"]}), (build_model(), {"dtype": torch.float16})]
    for options in {}, {"merge_adapters": True}:
        cases += [(fully_shard(with_lora(), mesh=everyone), options), (with_lora(), options)]
    cases += [(mlp(index), {})]  # Each rank is a stage of a pipeline, with a store of its own.
    for number, (model, options) in enumerate(cases):
        stage = index + 1 if number == len(cases) - 1 else 0
        urls = [Path(folder, f"{name}-{number}-{stage}") for name in ("behind", "plain")]
        behind, plain = (Publisher(url, **options) for url in urls)
        frozen = next(model.parameters()).requires_grad_(False)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        inner, peers = torch.optim.SGD(trained), Alone(RankGroup.of(range(4)))
        diloco = SparseDiLoCo(peers, [model], inner, None, 2, fragment_sync_delay=1, key="none")
        swaps = mock.Mock(wraps=diloco._model.shared_weights)
        with diloco, mock.patch.object(diloco._model, "shared_weights", swaps):
            diloco.publish_to(behind)
            for step in range(5):
                if step % 2 == 0:
                    with diloco.shared_weights():
                        if index == 0 or stage or shards.is_sharded(trained[0]):
                            plain.publish(model, diloco.round)
                for parameter in trained:
                    shards.local(parameter).mul_(1.01)
                if step == 2:  # As a heal does, after the last version has been taken.
                    behind.flush(), dist.barrier(), shards.local(frozen).mul_(2)
                    diloco._shared.hash_frozen(always=True)
                inner.step()
            behind.flush(), plain.flush(), dist.barrier()
            ours, theirs = ({path.read_bytes() for path in url.glob("data/*")} for url in urls)
            assert ours == theirs and len(ours) >= 3, number
            # Only where a layer has copies that no mesh declares does training stop for a swap.
            assert (swaps.call_count > 3) == (number == 2), number
            dist.barrier()
    os._exit(0)


def under_a_manager(island, index, port, lighthouse, folder, die_at):
    """An FSDP2 island of its own world, as torchrun starts it."""
    from torchft import Manager, ProcessGroupGloo

    logging.getLogger("torchft.manager").setLevel(logging.CRITICAL)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=index, world_size=2)
    manager = Manager(
        ProcessGroupGloo(timedelta(seconds=10)),
        lambda state: rank.load(state),
        lambda: rank.state(),
        min_replica_size=1,
        use_async_quorum=False,
        rank=index,
        world_size=2,
        store_addr="127.0.0.1",
        store_port=port,
        lighthouse_addr=lighthouse,
        replica_id="ab"[island],
        hostname="127.0.0.1",
    )
    mesh = init_device_mesh("cpu", (2,))
    rank = Rank(manager, mesh, "fsdp", 2 * island + index, seed=7 * (island and not die_at))
    start, together = rank.loss(), 0
    Path(folder, f"ready-{island}-{index}").touch()
    while len(list(Path(folder).glob("ready-*"))) < 4:
        time.sleep(0.05)
    # Until both islands have contributed to three rounds in a row, well after the kill.
    while together < 3:
        if rank.diloco.round == die_at and index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        report = rank.train(3).reports[-1]
        together = together + 1 if report.round > 4 and len(report.contributors) == 2 else 0
        time.sleep(0.2 * (report.islands == 1))
    rank.train(1).diloco.finish()
    torch.save(rank.flat(), Path(folder, f"weights-{island}-{index}"))
    result = {"heals": [r.healed for r in rank.reports if r.healed], "fall": start - rank.loss()}
    Path(folder, f"result-{island}-{index}").write_text(json.dumps(result))
    dist.barrier()
    os._exit(0)
