"""What lets large models fit: sharded loading, mixed precision, and a frozen model in BF16."""

import json
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_parameter_registration_hook

from diloco_recipes.config import load_config
from diloco_recipes.launch import Job, process_context
from diloco_recipes.models import (
    build_model,
    check_devices,
    pick_device,
    place_model,
    precision,
    trainable,
    uses_bf16,
)
from diloco_recipes.network import Groups
from diloco_recipes.outputs import export_model
from diloco_recipes.records import read_records
from diloco_recipes.runs import as_started, check_folder, claim_folder
from diloco_sparse import Follower, shards
from diloco_sparse.errors import InputError
from diloco_sparse.ranks import RankGroup
from tests.support.architectures import build, load_whole, logits
from tests.support.islands import exit_codes, same_bits
from tests.training.outputs import digest
from tests.training.runs import train_here

CPU, TOKENS = torch.device("cpu"), torch.arange(16)[None]
LORA = ["lora.rank=2", "inner.lr=1e-2", "rounds=2", "sync_every=2"]


@pytest.fixture
def stored(tiny, tokenizer):
    """Saves a model in BF16, as most are, and returns the settings that name it."""

    def save(kind, folder="start", **more):
        build(kind, **more).bfloat16().save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return [*tiny, f"model=./{folder}"]

    return save


def on_ranks(count, check, *arguments):
    jobs = [(Path.cwd(), rank, count, check, arguments) for rank in range(count)]
    ranks = [process_context().Process(target=_as_rank, args=job, daemon=True) for job in jobs]
    for rank in ranks:
        rank.start()
    assert exit_codes(ranks) == [0] * count


def _as_rank(folder, rank, count, check, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    check(Groups(RankGroup(dist.new_group()), dist.group.WORLD), *arguments)
    dist.destroy_process_group()


def _shards_make_the_whole(groups, cases):
    for settings in cases:
        config = load_config([*settings, "ranks=3"])
        (sharded, _), whole = place_model(config, CPU, groups), build_model(config)
        found, expected = dict(sharded.named_parameters()), dict(whole.named_parameters())
        assert found.keys() == expected.keys(), settings
        for name, parameter in found.items():
            assert same_bits(shards.whole(parameter).float(), expected[name].data), (settings, name)
            is_narrow = parameter.ndim > 1 and not parameter.requires_grad
            assert parameter.dtype == (torch.bfloat16 if is_narrow else torch.float32)
        assert same_bits(logits(sharded), logits(whole)), settings


@pytest.mark.process
def test_ranks_that_keep_only_their_rows_have_the_model_of_one_rank(stored):
    cases = []
    for kind in "llama", "mixtral", "gpt2", "mamba2", "qwen3_5":
        settings = stored(kind, kind)
        cases += [settings, [*settings, "from_scratch=true"]][: 1 if kind == "qwen3_5" else 2]
    cases += [[*cases[0], *LORA], [*cases[2], *LORA, "lora.targets=[w1,w2,w3,lm_head]"]]
    # The head is stored beside the embeddings. It is not tied if one rank's rows differ.
    for folder, change in ("same", 0), ("other", 1):
        cases.append(stored("llama", folder))
        tensors = load_file(f"{folder}/model.safetensors")
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1] += change
        save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    on_ranks(3, _shards_make_the_whole, cases)


def _anonymous_bytes():
    return (memory := psutil.Process().memory_info()).rss - memory.shared


def _holds_less_than_the_whole(groups, warm_up, cases):
    place_model(load_config([*warm_up, "ranks=4"]), CPU, groups)
    kept, seen = [], []
    with register_module_parameter_registration_hook(lambda *_: seen.append(_anonymous_bytes())):
        for settings in cases:
            seen[:] = [_anonymous_bytes()]
            kept.append(place_model(load_config([*settings, "ranks=4"]), CPU, groups)[0])
            whole = 4 * sum(parameter.numel() for parameter in kept[-1].parameters())
            assert max(*seen, _anonymous_bytes()) - seen[0] < 0.6 * whole, settings


@pytest.mark.process
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts shared pages")
def test_no_rank_holds_the_whole_model(stored):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16}
    settings = stored("mixtral", **sizes)
    cases = [settings, [*settings, "from_scratch=true"]]
    on_ranks(4, _holds_less_than_the_whole, stored("mixtral", "small"), cases)


def _computes_in_bf16(groups, cases):
    for settings in cases:
        config, seen = load_config([*settings, "ranks=2", "compute=bf16"]), set()
        model, _ = place_model(config, CPU, groups)
        layer = next(each for name, each in model.named_modules() if name.endswith("q_proj"))
        layer.register_forward_pre_hook(
            lambda m, _, s=seen: s.update(p.dtype for p in m.parameters())
        )
        with precision(config, CPU):
            model(input_ids=TOKENS + groups.ranks.rank, labels=TOKENS).loss.backward()
        assert seen == {torch.bfloat16}
        assert {(p.dtype, p.grad.dtype) for p in trainable(model)} == {(torch.float32,) * 2}
        found = torch.cat([shards.whole(p.grad).flatten() for p in trainable(model)])
        assert not torch.equal(found, found.bfloat16().float())  # A mean in BF16 would be equal.
        plain = build_model(config)
        plain(input_ids=torch.cat([TOKENS, TOKENS + 1]), labels=TOKENS.repeat(2, 1)).loss.backward()
        expected = torch.cat([p.grad.flatten() for p in trainable(plain)])
        assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.process
def test_fsdp_computes_with_bf16_weights_and_reduces_in_fp32(stored):
    settings = stored("llama")
    on_ranks(2, _computes_in_bf16, [settings, [*settings, *LORA, "activation_checkpointing=on"]])


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2", "mamba", "llama4_text", "qwen3_5"])
def test_a_frozen_model_is_held_in_bf16_and_still_computes_in_fp32(stored, kind):
    targets = {"mixtral": "[w1,w2,w3,lm_head]", "mamba": "[in_proj]"}.get(kind, "[]")
    lora = *LORA, f"lora.targets={targets}", f"activation_checkpointing={kind != 'llama4_text'}"
    config = load_config([*stored(kind), *lora])
    (narrow, _), wide = place_model(config, CPU, Groups(RankGroup())), build_model(config)

    def gradients(model, compute="fp32"):
        config.compute = compute
        torch.manual_seed(0)
        with precision(config, CPU):
            loss = model.train()(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss
        found = torch.autograd.grad(loss, trainable(model), materialize_grads=True)
        return torch.cat([each.flatten() for each in found])

    assert same_bits(expected := gradients(wide), gradients(narrow))
    assert (gradients(narrow, "bf16") - expected).norm() < 0.2 * expected.norm()
    frozen = [p for p in narrow.parameters() if p.ndim > 1 and not p.requires_grad]
    assert {parameter.dtype for parameter in frozen} == {torch.bfloat16}
    assert {parameter.dtype for parameter in trainable(narrow)} == {torch.float32}


def test_a_pass_in_fp32_leaves_the_model_as_a_publishers_thread_needs_it(stored):
    config, seen = load_config([*stored("llama"), *LORA, "compute=fp32"]), []
    model, _ = place_model(config, CPU, Groups(RankGroup()))
    layer = next(each for name, each in model.named_modules() if name.endswith("q_proj"))
    layer.register_forward_pre_hook(lambda *_: seen.extend(model.parameters()))
    with precision(config, CPU):
        model(input_ids=TOKENS)
    assert list(map(id, seen)) == list(map(id, model.parameters()))


def _ddp_gives_the_gradients_of_fp32(groups, settings):
    found = []
    for more in [], ["lora.fp32_base=true"]:
        config = load_config([*settings, *more, "ranks=2", "parallel=ddp", "compute=fp32"])
        model, wrapped = place_model(config, CPU, groups)
        with precision(config, CPU):
            loss = wrapped(input_ids=TOKENS + groups.ranks.rank, labels=TOKENS).loss
        loss.backward()
        found.append(torch.cat([parameter.grad.flatten() for parameter in trainable(model)]))
    assert found[0].any() and same_bits(*found)


@pytest.mark.process
def test_a_frozen_model_in_bf16_computes_in_fp32_under_ddp(stored):
    on_ranks(2, _ddp_gives_the_gradients_of_fp32, [*stored("llama"), *LORA])


def test_one_expert_is_widened_without_the_others(tiny):
    experts = torch.nn.Parameter(torch.ones(8, 4, 4).bfloat16(), requires_grad=False)
    with precision(load_config([*tiny, *LORA, "compute=fp32"]), CPU):
        one = experts[3]
    assert (one.dtype, one.untyped_storage().nbytes()) == (torch.float32, 4 * 4 * 4)


def _exports_with_its_shards_in_bf16(groups, settings, folder):
    for name, more in ("narrow", []), ("wide", ["lora.fp32_base=true"]):
        config = load_config([*settings, *more, "ranks=2"])
        model, _ = place_model(config, CPU, groups)
        for parameter in trainable(model):
            shards.local(parameter).add_(1e-3)
        held = {parameter: shards.local(parameter).nbytes for parameter in model.parameters()}
        export_model(Job(config, None, None, folder, rank=groups.ranks.rank), model, folder / name)
        assert all(shards.local(parameter).nbytes == size for parameter, size in held.items())


@pytest.mark.process
def test_an_export_takes_no_more_room_where_the_shards_are(stored):
    on_ranks(2, _exports_with_its_shards_in_bf16, [*stored("llama"), *LORA], Path.cwd())
    for file in "model.safetensors", "config.json", "adapter/adapter_model.safetensors":
        assert Path("narrow", file).read_bytes() == Path("wide", file).read_bytes()


def test_a_frozen_model_that_bf16_would_round_stays_in_fp32(tiny):
    model, _ = place_model(load_config([*tiny, *LORA]), CPU, Groups(RankGroup()))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_the_frozen_models_precision_changes_no_result(stored, in_process):
    settings = [*stored("llama"), *LORA, "islands=1", "lora.publish=merged"]
    settings += ["fragment_sync_delay=0"]  # The last round of a run that is extended has none.
    wide = train_here([*settings, "lora.fp32_base=true", "publish=wide-store"], "wide")
    train_here([*settings, "publish=narrow-store", "rounds=1"], "narrow")
    assert train_here([*settings, "publish=narrow-store"], "narrow") == wide
    for name in "wide", "narrow":
        Follower(f"{name}-store", f"{name}/served").update()
    for file in "model.safetensors", "config.json":
        for folder in "model", "served":
            assert len({Path(n, folder, file).read_bytes() for n in ("wide", "narrow")}) == 1
    records = (read_records(Path(name, "islands/island-0")) for name in ("wide", "narrow"))
    assert len({each.evaluations[-1].held_out for each in records}) == 1


def test_a_run_from_before_the_key_keeps_its_frozen_model_in_fp32(tiny):
    with claim_folder(config := load_config([*tiny, *LORA, "backup_device=cpu"]), "run") as folder:
        assert as_started(config).lora.fp32_base is None
    manifest = json.loads((folder / "run.json").read_text())
    del manifest["settings"]["lora.fp32_base"]
    (folder / "run.json").write_text(json.dumps(manifest))
    check_folder(config := as_started(load_config([*tiny, *LORA])), "run")
    assert (config.lora.fp32_base, config.backup_device) == (True, "auto")


@pytest.mark.process
@pytest.mark.slow
@pytest.mark.parametrize("fp32_base", ["null", "true"])
def test_sites_in_bf16_and_in_fp32_train_together(stored, cli, background, fp32_base):
    settings = [*stored("llama"), *LORA, "islands=[east,west]", "site.bucket=bucket", "ranks=2"]
    first = [*settings, f"lora.fp32_base={fp32_base}"]
    east = background("run", *first, "site.island=east", "compute=bf16")
    cli("run", *first, "site.island=west")
    east.assert_exits_with(0)
    assert digest("runs/test/east") == digest("runs/test/west")
    shutil.move("runs", "finished")  # Whoever comes later learns the precision from the bucket.
    assert digest("finished/test/east") in cli("export", "-o", "newest", *settings).output
    models = (load_whole(each, torch.float32) for each in ("newest", "finished/test/east/model"))
    assert same_bits(*map(logits, models))


def test_auto_takes_mps_for_one_rank_where_there_is_no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    cases = [], ["ranks=2"], ["device=cpu"]
    assert [pick_device(load_config(each), 1).type for each in cases] == ["mps", "cpu", "cpu"]
    assert not uses_bf16(load_config(), torch.device("mps"))
    check_devices(load_config(), 1)
    with pytest.raises(InputError, match="backup_device=cuda: this run trains on MPS"):
        check_devices(load_config(["backup_device=cuda"]), 1)
