"""The Trainer under the real DeepSpeed and FSDP2, on CPU ranks. A run has 14 steps in 4 rounds."""

import functools
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from diloco_sparse import Follower
from tests.integrations.trainers.test_forks import assert_merged, cli

pytestmark = [
    pytest.mark.process,
    pytest.mark.slow,
    pytest.mark.skipif(
        not (find_spec("deepspeed") or Path(sys.prefix, "deepspeed").exists()),
        reason="`make test-all` installs DeepSpeed",
    ),
]

EAST, WEST = {"name": "east", "ranks": 2}, {"name": "west", "ranks": 2, "sharding": "fsdp2"}
EVERY_SECOND_STEP = {"eval_strategy": "steps", "save_strategy": "steps"}
EVERY_SECOND_STEP |= {"eval_steps": 2, "save_steps": 2}
OWN_OPTIMIZER = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
    "data_types": {"grad_accum_dtype": "fp32"},
}
OFFLOADED = {
    "zero_force_ds_cpu_optimizer": False,
    "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
}


def saved(folder):
    """FSDP2 saves the tied head too."""
    (path,) = folder.glob("*.safetensors")
    return {name: t.bfloat16() for name, t in load_file(path).items() if name != "lm_head.weight"}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture(scope="module")
def in_fp32(sharded, tmp_path_factory):
    @functools.cache
    def run(sharding):
        # Clipping, accumulation, a fused Adam and ZeRO-3's own `linear` would round differently.
        arguments = {"bf16": False, "max_grad_norm": 0, "gradient_accumulation_steps": 1}
        arguments["optim"] = "adamw_torch"
        config = {"zero_optimization": {"memory_efficient_linear": False}}
        east = EAST | {"sharding": sharding, "config": {} if sharding == "fsdp2" else config}
        sites = (site | {"arguments": arguments} for site in (east, WEST))
        return sharded(tmp_path_factory.mktemp(sharding), *sites)

    return run


@pytest.mark.parametrize("sharding", ["zero1", "zero2", "zero3"])
def test_zero_gives_the_weights_of_fsdp2(in_fp32, sharding):
    """So the own outer step has been given the same second moments and weight decay."""
    (east, west), (expected, _) = in_fp32(sharding), in_fp32("fsdp2")
    assert east[0].masters == east[1].masters and len({rank.weights for rank in east + west}) == 1
    if sharding == "zero3":  # Its gradients differ in their last bits, which rounding may show.
        assert (abs(east[0].second_round - expected[0].second_round) > 1e-5).mean() < 1e-3
    else:
        assert (east[0].masters, east[0].weights) == (expected[0].masters, expected[0].weights)


@pytest.mark.parametrize(
    ("sharding", "config"),
    [("zero1", OWN_OPTIMIZER), ("zero2", OFFLOADED), ("zero3", {}), ("fsdp2", {})],
    ids=["zero1", "zero2", "zero3", "fsdp2"],
)
def test_bf16_sites_save_and_publish_the_shared_weights_and_resume(
    sharded, tmp_path, sharding, config
):
    """East leads, and so publishes. At step 7 the second round is in flight."""
    common = {"arguments": EVERY_SECOND_STEP | {"save_steps": 7}}
    sites = EAST | common | {"sharding": sharding, "config": config}, WEST | common
    east, west = sharded(tmp_path, *(s | {"diloco": {"publish": "store"}} for s in sites))
    assert len({rank.weights for rank in east + west}) == 1
    assert [rank.stale for rank in east] == [[], []]
    assert list(east[0].losses) == [2, 4, 8, 12, 14]
    assert east[0].losses == pytest.approx(west[0].losses, rel=1e-3)
    assert east[0].masters[7] != west[0].masters[7]
    for folder in ("checkpoint-7", "final"):
        assert_same(saved(tmp_path / "east" / folder), saved(tmp_path / "west" / folder))
    Follower(tmp_path / "store", tmp_path / "served").update()
    assert_same(saved(tmp_path / "served"), saved(tmp_path / "west/final"))

    shutil.rmtree(tmp_path / "bucket")
    again = sharded(tmp_path, *(s | {"resume": f"{s['name']}/checkpoint-7"} for s in sites))
    assert {rank.weights for ranks in again for rank in ranks} == {east[0].weights}


@pytest.mark.parametrize("sharding", ["zero2", "zero3"])
def test_sites_in_bf16_start_from_the_checkpoints_own_weights(sharded, tiny, tmp_path, sharding):
    """DeepSpeed rounds them, and so does the load at west. At a rate of 0 they stay as they are."""
    common = {"arguments": {"learning_rate": 0, "max_steps": 8}}
    sites = EAST | {"sharding": sharding}, WEST | {"dtype": torch.bfloat16}, {"name": "plain"}
    results = sharded(tmp_path, *(site | common for site in sites))
    assert len({ranks[0].masters[1] for ranks in results}) == 1
    assert not any(report.healed for ranks in results for report in ranks[0].reports)
    assert results[0][0].stale == []


def test_without_a_delay_each_round_leaves_the_same_masters(sharded, tmp_path):
    common = {"diloco": {"fragment_sync_delay": 0}}
    east, west = sharded(tmp_path, EAST | common | {"sharding": "zero3"}, WEST | common)
    same = [step for step, masters in east[0].masters.items() if masters == west[0].masters[step]]
    assert same == [4, 8, 12]


def test_killed_sites_of_one_and_two_ranks_reach_the_loss_of_plain_ones(
    call_sharded, tiny, tmp_path
):
    results, losses = call_sharded("compare", tmp_path, tiny, 32, 1e-3)
    east, west = results["sharded"]
    assert [rank.resumed for rank in east + west] == [True] * 3
    assert east[0].reports[0].healed == "replay"
    assert len({rank.weights for rank in east + west}) == 1
    # East repeats the steps since its checkpoint. That adds a round, and lowers the loss by 1%.
    assert east[0].reports[-1].round == results["plain"][0][0].reports[-1].round + 1
    assert 0.98 < losses["sharded"] / losses["plain"] < 1
    assert losses["plain"] < 0.9 * losses["start"]


@pytest.mark.parametrize("sharding", ["zero2", "zero3"])
def test_lora_on_a_frozen_base_is_synced_shown_and_published(sharded, tmp_path, sharding):
    """The adapters have 5 rows. ZeRO rounds them at the start, so west must take a copy."""
    common = {"lora": True, "dtype": torch.bfloat16, "callbacks": ["Reader"]}
    zero = {"sharding": sharding, "diloco": {"publish": "store"}}
    sites = EAST | common | {"sharding": "fsdp2"}, WEST | common | zero
    east, west = sharded(tmp_path, *sites)
    assert len({rank.weights for rank in east + west}) == 1
    assert [rank.stale for rank in west] == [[], []]
    seen = west[0].seen
    assert seen == west[1].seen and seen[3] != seen[4] == seen[7] != seen[8]
    Follower(tmp_path / "store", tmp_path / "served").update()
    assert_same(saved(tmp_path / "served"), saved(tmp_path / "east/final"))


@pytest.mark.parametrize(("sharding", "config"), [("zero3", {}), ("zero1", OWN_OPTIMIZER)])
def test_a_lora_run_is_exported_and_goes_on_at_a_fork(sharded, tiny, tmp_path, sharding, config):
    saving = {"max_steps": 12, "save_strategy": "steps", "save_steps": 12, "logging_steps": 1}
    site = EAST | {"sharding": sharding, "config": config, "lora": True, "arguments": saving}
    ((before, _),) = sharded(tmp_path, site)
    old = (tmp_path / "bucket").rename(tmp_path / "old")
    cli("export", old, "-o", tmp_path / "adapter")
    assert_same(saved(tmp_path / "adapter"), saved(tmp_path / "east/final"))
    cli("export", old, f"model={tiny}", "-o", tmp_path / "merged")
    assert_merged(tmp_path / "merged", tiny, torch.bfloat16, tmp_path / "adapter")
    cli("fork", old, tmp_path / "bucket", "--round=1")
    ((after, _),) = sharded(tmp_path, site | {"resume": True})
    assert [report.round for report in after.reports] == [2, 3]
    assert after.rates == before.rates and len(set(after.rates)) == 12


@pytest.mark.parametrize(("sharding", "ranks"), [("fsdp2", 1), ("fsdp2", 4), ("zero3", 1)])
def test_a_site_resumes_with_other_ranks(sharded, call_sharded, tmp_path, sharding, ranks):
    """The batch is the same in all, so only the order of sums and the dropout differ."""
    site = EAST | {"sharding": sharding, "arguments": {"save_strategy": "steps", "save_steps": 6}}
    ((unbroken, _),) = sharded(tmp_path, site)
    shutil.rmtree(tmp_path / "bucket")
    if sharding == "zero3":
        call_sharded("make_universal", tmp_path / "east/checkpoint-6/global_step6")
        site["config"] = {"checkpoint": {"load_universal": True}}
    ((resumed, *_),) = sharded(tmp_path, site | {"ranks": ranks, "resume": "east/checkpoint-6"})
    assert [report.round for report in resumed.reports] == [2, 3, 4]
    assert resumed.loss == pytest.approx(unbroken.loss, rel=0.005)
    assert len([*tmp_path.glob("east/checkpoint-12/diloco_sparse-*")]) == ranks


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"sharding": "zero3"}, {"sharding": "zero3", "ranks": 1}),
        ({"sharding": "zero2"}, {"sharding": None}),
        ({"sharding": "fsdp2", "lora": True}, {"sharding": None, "ranks": 1}),
        ({"sharding": None}, {"sharding": "fsdp2"}),
        ({"sharding": "zero1", "config": OWN_OPTIMIZER}, {"sharding": "zero3"}),
    ],
)
def test_a_site_resumes_under_other_sharding_on_its_schedule(sharded, tmp_path, before, after):
    """Only Adam's moments are lost."""
    arguments = EVERY_SECOND_STEP | {"save_steps": 6, "eval_steps": 6, "logging_steps": 1}
    site = EAST | before | {"arguments": arguments | {"load_best_model_at_end": True}}
    ((unbroken, _),) = sharded(tmp_path, site)
    shutil.rmtree(tmp_path / "bucket")
    ((resumed, *_),) = sharded(tmp_path, site | after | {"resume": "east/checkpoint-6"})
    assert [report.round for report in resumed.reports] == [2, 3, 4]
    assert resumed.rates == pytest.approx(unbroken.rates)
    assert resumed.loss == pytest.approx(unbroken.loss, rel=0.02)


def test_a_newcomer_under_other_sharding_starts_from_the_shared_weights(sharded, tmp_path):
    """The checkpoint is from the middle of a round, where untrained weights could pass for own."""
    site = {"name": "east", "arguments": {"save_strategy": "steps", "save_steps": 10}}
    ((unbroken,),) = sharded(tmp_path, site)
    shutil.rmtree(tmp_path / "bucket")
    newcomer = WEST | {"resume": "east/checkpoint-10", "diloco": {"as_newcomer": True}}
    ((resumed, _),) = sharded(tmp_path, newcomer)
    assert resumed.loss == pytest.approx(unbroken.loss, rel=0.04)


def test_a_site_that_leaves_zero_must_keep_its_frozen_base_in_bf16(sharded, tmp_path):
    site = {"name": "east", "lora": True, "arguments": {"save_strategy": "steps", "save_steps": 6}}
    sharded(tmp_path, site | {"sharding": "zero2"})
    with pytest.raises(RuntimeError, match=r"frozen dtypes: .*float32.* on 'east', .*bfloat16"):
        sharded(tmp_path, site | {"resume": "east/checkpoint-6"})


def test_other_ranks_may_not_move_the_end_of_the_epochs(sharded, tmp_path):
    arguments = {"max_steps": -1, "num_train_epochs": 0.1, "per_device_train_batch_size": 4}
    site = WEST | {"ranks": 1, "arguments": arguments | {"save_strategy": "steps", "save_steps": 6}}
    sharded(tmp_path, site)
    with pytest.raises(RuntimeError, match="a step had 8 rows and now has 16"):
        sharded(tmp_path, site | {"ranks": 2, "resume": "west/checkpoint-6"})


def test_a_hook_on_one_rank_sees_the_shared_weights(sharded, tmp_path):
    site = EAST | {"sharding": "zero2", "callbacks": ["OnFirstRank"]}
    ((first, second),) = sharded(tmp_path, site)
    assert first.seen[3] != first.seen[4] == first.seen[7] and not second.seen


def test_the_best_model_is_the_one_that_was_evaluated(sharded, tmp_path):
    """The highest loss counts as best. Its checkpoint is from the middle of the first round."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    common = {"arguments": EVERY_SECOND_STEP | best | {"greater_is_better": True, "max_steps": 6}}
    east, west = sharded(tmp_path, EAST | common | {"sharding": "zero3"}, WEST | common)
    assert len({rank.weights for rank in east + west}) == 1
    assert east[0].loss == east[0].losses[2] and west[0].loss == west[0].losses[2]


@pytest.mark.parametrize("skips", [True, False])
def test_a_nan_costs_a_step_if_deepspeed_skips_it_and_else_a_round(sharded, tmp_path, skips):
    config = {"bf16": {"enabled": True, "check_grad_overflow": skips}}
    east = EAST | {"sharding": "zero2", "config": config, "callbacks": ["Poison"]}
    east, west = sharded(tmp_path, east, WEST | {"dtype": torch.bfloat16})
    assert [len(report.contributors) for report in east[0].reports] == [2, 1 + skips, 2, 2]
    assert len({rank.weights for rank in east + west}) == 1


@pytest.mark.parametrize(
    ("site", "cause"),
    [
        ({"sharding": "zero0"}, "ZeRO stage 0"),
        (
            {"config": {"zero_optimization": {"offload_param": {"device": "nvme"}}}},
            "offloading to NVMe",
        ),
        (
            {
                "config": {
                    "bf16": {
                        "enabled": True,
                        "bf16_master_weights_and_grads": True,
                        "bf16_optimizer_states": True,
                    }
                }
            },
            "bf16_master_weights_and_grads",
        ),
    ],
)
def test_what_cannot_work_is_refused(sharded, tmp_path, site, cause):
    with pytest.raises(RuntimeError, match=f"ValueError: rounds cannot run under {cause}"):
        sharded(tmp_path, {"name": "east", "sharding": "zero2"} | site)
