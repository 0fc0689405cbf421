"""A run that ends well has published its first and its last weights, whoever was to do so."""

import copy
import threading
from contextlib import nullcontext

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from diloco_sparse import Bucket, Follower, MismatchError, Publisher, SparseDiLoCo, Visible, shards
from diloco_sparse.errors import StoreError
from diloco_sparse.optimizer import publishing
from diloco_sparse.patches import codec
from diloco_sparse.patches.publications import Store
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport.base import Alone
from tests.support.architectures import build
from tests.support.islands import Site, alone, flat, in_group, mlp, noise, same_bits, together
from tests.support.patches import publish


def served(url):
    publication = Follower(url, model := mlp(9).bfloat16()).update()
    return publication.step, flat(model.parameters())


def kinds(url):
    manifests = Store(url, None).manifests().values()
    return [
        (m.step, *("patch" if item.base else "snapshot" for item in m.items)) for m in manifests
    ]


@pytest.mark.parametrize("through", ["a group", "a bucket"])
def test_each_version_from_the_start_is_published_once(url, tmp_path, through):
    def island(peers, rank):
        site = Site(peers, rank, name="ab"[rank])
        site.diloco.publish_to(publisher := Publisher(url)), publisher.flush()
        assert same_bits(site.weights(), flat(mlp().parameters()))
        assert served(url)[0] == 0 and same_bits(served(url)[1], site.weights().bfloat16())
        site.train(6).finish()
        assert served(url)[0] == 2 and same_bits(served(url)[1], site.weights().bfloat16())

    if through == "a group":
        in_group(2, island)
    else:
        bucket = Bucket(tmp_path / "bucket", min_islands=2)
        together(lambda: island(bucket, 0), lambda: island(bucket, 1))
    assert kinds(url) == [(0, "snapshot"), (1, "patch"), (2, "patch")]


def test_another_island_publishes_the_end_if_the_leader_does_not(url, monkeypatch):
    monkeypatch.setattr(publishing, "_PATIENCE", 0)

    def island(group, rank):
        site = Site(group, rank, name="ab"[rank])
        if rank:
            site.diloco.publish_to(Publisher(url))
        site.train(6).finish()
        return site.weights().bfloat16()

    final, _ = in_group(2, island)
    assert served(url)[0] == 2 and same_bits(served(url)[1], final)


def test_a_late_start_is_published_and_so_is_an_end_that_has_expired(url, monkeypatch):
    monkeypatch.setattr(publishing, "_PATIENCE", 0)
    site = Site(alone(), 0).train(6)
    site.diloco.publish_to(publisher := Publisher(url)), publisher.flush()
    assert kinds(url) == [(2, "snapshot")]
    next(url.glob("data/*")).unlink()
    site.finish()
    assert served(url)[0] == 2 and same_bits(served(url)[1], site.weights().bfloat16())


def test_the_start_replaces_that_of_islands_which_never_met(url):
    for seed in (1, 2):
        site = Site(alone(), 0, model=mlp(seed))
        site.diloco.publish_to(publisher := Publisher(url)), publisher.flush()
        assert served(url)[0] == 0 and same_bits(served(url)[1], site.weights().bfloat16())


def test_a_resumed_run_goes_on_with_patches(url):
    first = Site(alone(), 0)
    first.diloco.publish_to(Publisher(url)), first.train(3).finish()
    resumed = Site(alone(), 0, model=copy.deepcopy(first.model))
    resumed.diloco.load_state_dict(first.diloco.state_dict())
    resumed.diloco.publish_to(publisher := Publisher(url)), publisher.flush()
    resumed.train(3).finish()
    assert kinds(url) == [(0, "snapshot"), (1, "patch"), (2, "patch")]


def test_a_run_cannot_end_well_in_the_store_of_another(url):
    publish(Publisher(url), 5)
    site = Site(alone(), 0)
    site.diloco.publish_to(Publisher(url))
    with pytest.raises(MismatchError, match="belongs to another run: run"):
        site.train(3).finish()
    assert kinds(url) == [(5, "snapshot")]


def test_a_round_that_cannot_be_published_is_still_reported(url, monkeypatch):
    site = Site(alone(), 0)
    site.diloco.publish_to(publisher := Publisher(url))
    monkeypatch.setattr(publisher, "publish", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        site.train(3)
    assert [report.round for report in site.committed()] == [site.diloco.round] == [1]


def test_training_goes_on_while_a_round_is_coded_and_the_next_commit_waits(url, monkeypatch):
    site = Site(alone(), 0, model=nn.Sequential(nn.BatchNorm1d(64), mlp()), fragment_sync_delay=1)
    site.diloco.publish_to(publisher := Publisher(url)), site.train(3), publisher.flush()
    free, frames = threading.Event(), codec.Encoder.frames

    def held(*args):
        assert free.wait(60)
        yield from frames(*args)

    monkeypatch.setattr(codec.Encoder, "frames", held)
    with site.train(3).diloco.shared_weights():
        expected = copy.deepcopy(site.model)
    assert site.train(2).diloco.round == 2 and kinds(url)[-1][0] == 1
    threading.Timer(0.3, free.set).start()
    site.train(1), publisher.flush()
    with Publisher(url.with_name("expected")) as plain:
        plain.publish(expected)
    steps = {manifest.step: manifest for manifest in Store(url, None).manifests().values()}
    assert steps[2].publication.digest == plain.flush().digest


def lora():
    return peft.get_peft_model(build("llama"), peft.LoraConfig(r=4, target_modules=["q_proj"]))


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (1,)))


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def prefix():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(build("llama"), config)


def lora_on_parameters():
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["q_proj.weight"])
    return peft.get_peft_model(build("llama"), config)


def test_layers_that_peft_rebuilds_in_each_pass_are_not_merged_behind_training(url):
    converter = Publisher(url, merge_adapters=True).converter
    assert converter.dtypes(lora()) and not converter.dtypes(lora_on_parameters())


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: build("mixtral"), {}),
        (lambda: build("mixtral"), {"dtype": torch.float8_e4m3fn}),
        (lambda: build("llama").bfloat16(), {"dtype": None}),
        (lora, {"merge_adapters": True}),
        (lora_on_parameters, {"merge_adapters": True}),
        (lora, {}),
        (prefix, {}),
        (lambda: sharded(build("mixtral")), {}),
        (lambda: sharded(lora()), {"merge_adapters": True, "dtype": torch.float8_e4m3fn}),
    ],
    ids=[
        "renamed",
        "fp8",
        "bf16",
        "merged",
        "wrapped",
        "adapter",
        "prefix",
        "sharded",
        "sharded fp8",
    ],
)
@pytest.mark.usefixtures("one_rank")
def test_the_anchors_give_the_bytes_of_a_model_that_holds_them(tmp_path, make, options):
    behind, plain = (Publisher(tmp_path / name, **options) for name in ("behind", "plain"))
    model = make()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    inner = torch.optim.SGD(trained, lr=1.0)
    with SparseDiLoCo(alone(), [model], inner, sync_every=2, fragment_sync_delay=1) as diloco:
        diloco.publish_to(behind)
        for step in range(5):
            if step % 2 == 0:
                with diloco.shared_weights():
                    plain.publish(model, diloco.round)
            for parameter in trained:
                shards.local(parameter).add_(noise(step, 1e-2, parameter.shape))
            inner.step()
        behind.flush(), plain.flush()
        ours, theirs = (
            {path.read_bytes() for path in tmp_path.glob(f"{name}/data/*")}
            for name in ("behind", "plain")
        )
        assert ours == theirs and len(ours) >= 3


def test_what_is_synced_in_fp32_is_published_so_whichever_replica_owns_it(tmp_path):
    def rank(group, _):
        model = nn.ParameterDict({name: noise(1, 1, (8, 8)) for name in ("a", "b", "c")})
        rule = Visible(precision_by_name={"[ab]": "fp32"})
        arguments = Alone(RankGroup(group)), [model], torch.optim.SGD(model.parameters())
        with SparseDiLoCo(*arguments, compressor=rule, key="none") as diloco:
            diloco.publish_to(Publisher(tmp_path))
            diloco.finish()

    in_group(2, rank)
    served = {"a": torch.zeros(8, 8), "b": torch.zeros(8, 8), "c": torch.zeros(8, 8).bfloat16()}
    Follower(tmp_path, served).update()
    assert same_bits(served["a"], served["b"], noise(1, 1, (8, 8)))


@pytest.mark.parametrize("failing", [0, 1])
def test_ranks_train_on_while_they_send_and_outlast_a_failure(url, monkeypatch, failing):
    free, to_first, calls = threading.Event(), RankGroup.to_first, []

    def held(ranks, messages):
        calls.append(ranks.rank)
        if calls.count(ranks.rank) == 2 and free.wait(60) and ranks.rank == failing:
            raise torch.OutOfMemoryError
        return to_first(ranks, messages)

    def rank(group, index):
        site = Site(Alone(RankGroup(group)), 0, key="none")
        site.diloco.publish_to(publisher := Publisher(url)), site.train(5)
        assert not free.is_set()
        group.barrier().wait(), free.set()
        with pytest.raises(StoreError, match="OutOfMemory") if index == 0 else nullcontext():
            publisher.flush()
        return site.train(1).finish().weights().bfloat16()

    monkeypatch.setattr(RankGroup, "to_first", held)
    final, _, _ = in_group(3, rank)
    assert served(url)[0] == 2 and same_bits(served(url)[1], final)
