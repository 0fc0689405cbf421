"""Islands that finish hold the same model, or are refused. A failed commit leaves a whole state."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from transformers import LlamaConfig, LlamaForCausalLM

from diloco_sparse import Bucket, MismatchError, SparseDiLoCo
from tests.support.islands import (
    Site,
    alone,
    cluster,
    flat,
    in_group,
    loss_on,
    mlp,
    same_bits,
    seeded,
)


@pytest.fixture(params=["group", "bucket"])
def pair(request, tmp_path):
    """Runs `island(peers, rank)` twice, and gives each one's result or its `MismatchError`."""

    def run(island):
        def guarded(group, rank):
            peers = group if request.param == "group" else Bucket(tmp_path, min_islands=2)
            try:
                return island(peers, rank)
            except MismatchError as error:
                return error

        return in_group(2, guarded)

    return run


def train(model, inner, rank, steps):
    for step in range(steps):
        inner.zero_grad()
        loss_on(model, 1000 * rank + step).backward()
        inner.step()


def partly_frozen(seed=0):
    model = mlp()
    model[0].load_state_dict(mlp(seed)[0].state_dict())
    model[0].requires_grad_(False)
    return model


def test_leaving_the_block_finishes(pair):
    def island(peers, rank):
        model = mlp()
        inner = torch.optim.AdamW(model.parameters())
        with SparseDiLoCo(peers, [model], inner, None, 4, name=f"site{rank}") as diloco:
            train(model, inner, rank, 5 + rank)
        return flat(model.parameters()), diloco.round

    (first, rounds), (second, _) = pair(island)
    assert same_bits(first, second) and rounds == 2


@pytest.mark.parametrize("ending", ["save", "error"])
def test_leaving_after_a_save_or_an_error_starts_no_round(ending):
    site = Site(alone(), 0).train(4)
    if ending == "save":
        site.diloco.state_dict()
    site.diloco.__exit__(KeyError if ending == "error" else None, None, None)
    assert (site.diloco.round, site.diloco.inner_steps) == (1, 1)


def with_lora(alpha):
    config = peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=["0"])
    return seeded(lambda: peft.get_peft_model(mlp_layers(), config))


def mlp_layers():
    return nn.Sequential(nn.Linear(64, 4))


def llama(**settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 8}
    config = LlamaConfig(**sizes, **{"num_attention_heads": 2} | settings)
    return seeded(lambda: LlamaForCausalLM(config))


def meet(peers, rank, model):
    inner = torch.optim.SGD(model.parameters())
    with SparseDiLoCo(peers, [model], inner, None, 1, name=f"site{rank}") as diloco:
        inner.step()
    return diloco.round


@pytest.mark.parametrize(
    ("build", "setting"),
    [
        (lambda rank: with_lora(8 + 24 * rank), "scaling.default"),
        (lambda rank: llama(rope_theta=10_000 * 50**rank), "rope_theta"),
        (lambda rank: llama(hidden_act=("silu", "gelu")[rank]), "hidden_act"),
        (lambda rank: nn.Sequential(nn.LayerNorm(4, eps=0.1**rank)), "0.eps"),
    ],
)
def test_a_setting_that_shapes_the_output_must_be_the_same(build, setting, tmp_path):
    def refused(peers, rank):
        with pytest.raises(MismatchError, match=setting):
            meet(peers, rank, build(rank))

    in_group(2, refused)
    assert meet(Bucket(tmp_path, min_islands=1), 0, build(0)) == 1
    refused(Bucket(tmp_path, min_islands=1), 1)


def test_settings_that_leave_the_output_alone_or_that_one_version_lacks_may_differ(pair):
    settings = {}, {"use_cache": False, "attention_dropout": 0.1, "pad_token_id": 1, "newer": 3}
    models = [llama(**each) for each in settings]
    assert pair(lambda peers, rank: meet(peers, rank, models[rank])) == [1, 1]


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("changers", [{0}, {0, 1}])
def test_frozen_weights_may_change_only_alike(pair, changers, hidden):
    def island(peers, rank):
        site = Site(peers, rank, model=partly_frozen(), name=f"site{rank}").train(10)
        if rank in changers:
            bias = site.model[0].bias
            (bias.data if hidden else bias)[3] += 1
        return site.train(1).finish().weights()

    ends = pair(island)
    if len(changers) == 2:
        assert same_bits(*ends)
    else:
        assert all("frozen parameters of 'site0', 'site1'" in str(end) for end in ends)


@pytest.mark.parametrize("version", [3, 4])
def test_a_resume_needs_the_same_frozen_weights(version):
    trained = Site(alone(), 0, model=partly_frozen()).train(6)
    state = copy.deepcopy(trained.diloco.state_dict())
    state |= {"version": version, "ledger": state["ledger"][: version - 1]}
    resumed = Site(alone(), 0, model=partly_frozen(seed=1))
    resumed.diloco.load_state_dict(state)
    resumed.model[2:].load_state_dict(trained.model[2:].state_dict())
    with pytest.raises(MismatchError, match="frozen parameters are not those"):
        resumed.train(1)
    resumed.model.load_state_dict(trained.model.state_dict())
    assert resumed.train(3).diloco.round == 3


def test_a_resume_tells_other_frozen_weights_from_buffers_that_have_changed():
    def site(seed):
        return Site(alone(), 0, model=nn.Sequential(nn.BatchNorm1d(64), partly_frozen(seed)))

    trained, resumed = site(0).train(6), site(0)
    resumed.model.load_state_dict(trained.model.state_dict())
    resumed.diloco.load_state_dict(trained.diloco.state_dict())
    resumed.diloco.catch_up()
    resumed.diloco.load_state_dict(trained.diloco.state_dict())
    resumed.model[1][0].bias.data += 1
    with pytest.raises(MismatchError, match="frozen parameters are not those"):
        resumed.diloco.catch_up()


def test_a_master_copy_in_place_of_the_parameters_is_refused():
    site = Site(alone(), 0)
    master = site.weights()
    with pytest.raises(ValueError, match="1 tensors that are in no fragment"):
        SparseDiLoCo(alone(), [site.model], torch.optim.SGD([nn.Parameter(master)]))
    site.train(2)
    site.inner.param_groups[0]["params"], master.grad = [master], torch.ones_like(master)
    with pytest.raises(ValueError, match="1 tensors that are in no fragment"):
        site.inner.step()


class MasterSGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master_param", parameter.detach().float())
            parameter.data.copy_(master.sub_(0.1 * parameter.grad))


def test_master_weights_in_the_optimizers_state_follow_a_round():
    def island(group, rank):
        model = mlp().bfloat16()
        inner = MasterSGD(model.parameters())
        with SparseDiLoCo(group, [model], inner, None, 4, compressor="dense"):
            train(model, inner, rank, 8)
        return flat(state["master_param"] for state in inner.state.values())

    first, second = in_group(2, island)
    assert (first - second).norm() < 2**-8 * first.norm()


@pytest.mark.parametrize(("lr", "refused"), [(1e-5, True), (3e-3, False)])
def test_16_bit_weights_are_refused_if_their_steps_round_away_after_the_warm_up(lr, refused):
    site = Site(alone(), 0, model=mlp().bfloat16())
    for step in range(9):
        site.inner.param_groups[0]["lr"] = lr * 2.0 ** (step - 8)
        site.train(1)
    if refused:
        with pytest.raises(ValueError, match="the inner steps round away"):
            site.train(3)
    else:
        site.train(3)
    assert site.diloco.round == 4 - refused


@pytest.mark.parametrize("case", ["master", "stochastic", "resumed"])
def test_small_16_bit_steps_that_are_kept_or_that_end_a_schedule_are_not_refused(case):
    model, state = mlp().bfloat16(), None
    inner = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if case == "master":
        inner = MasterSGD(model.parameters())
    elif case == "stochastic":
        optim = pytest.importorskip("torchao.optim")
        inner = optim._AdamW(model.parameters(), lr=1e-5, bf16_stochastic_round=True)
    else:
        state = Site(alone(), 0, model=model, lr=3e-3, name="east").train(3).diloco.state_dict()
    with (
        torch.compiler.set_stance("force_eager"),
        SparseDiLoCo(alone(), [model], inner, None, 1, name="east") as diloco,
    ):
        if state:
            diloco.load_state_dict(state)
        train(model, inner, 0, 2)
    assert diloco.round == 2 + bool(state)


def test_islands_hear_one_anothers_introductions(pair):
    def island(peers, rank):
        site = Site(peers, rank, name=f"site{rank}").train(3)
        site.diloco.introduce(f"shard {rank}")
        with pytest.raises(ValueError, match="at most 256"):
            site.diloco.introduce(257 * "x")
        return [report.introductions for report in site.train(3).reports]

    assert pair(island) == 2 * [[{}, {"site0": "shard 0", "site1": "shard 1"}]]


def sequence(inner):
    parts = lr_scheduler.LinearLR(inner, 0.1, total_iters=4), lr_scheduler.ExponentialLR(inner, 0.9)
    return lr_scheduler.SequentialLR(inner, list(parts), [4])


@pytest.mark.parametrize("build", [lambda o: lr_scheduler.LambdaLR(o, lambda n: 0.9**n), sequence])
def test_a_newcomer_takes_up_the_schedule_where_the_run_is(build, tmp_path):
    def rates(name, steps):
        site = Site(Bucket(tmp_path, min_islands=1, grace=0), 0, name=name)
        by_step, by_epoch = build(site.inner), lr_scheduler.StepLR(site.inner, 1, gamma=1)
        seen = {}
        for _ in range(steps):
            position = 3 * site.train(1).diloco.round + site.diloco.inner_steps
            by_step.step()
            seen[position] = site.inner.param_groups[0]["lr"]
        site.diloco.__exit__(KeyError, None, None)
        assert by_epoch.last_epoch == 0
        return seen

    first, late = rates("first", 14), rates("late", 4)
    assert late[16] == pytest.approx(first[14] * 0.9**2)


def test_a_schedule_that_has_caught_up_does_not_train_at_a_negative_rate(tmp_path):
    Site(Bucket(tmp_path, min_islands=1), 0, name="east").train(6).diloco.__exit__(KeyError)
    late = Site(Bucket(tmp_path, min_islands=1), 0, name="east")
    schedule = lr_scheduler.LambdaLR(late.inner, lambda step: 1 - step / 12)
    with pytest.raises(RuntimeError, match="has passed its end"):
        for _ in range(12):
            late.train(1)
            schedule.step()


@pytest.mark.lighthouse
def test_registered_state_that_no_heal_could_carry_is_refused_at_the_first_step():
    with cluster(1) as running:
        state = {"load_state_dict": print, "state_dict": lambda: {"sampler": object()}}
        with pytest.raises(ValueError, match=r"no heal could carry.*sampler"):
            Site(running.manager("paris", **state), 0).train(1)


def test_a_remote_bucket_is_not_written_without_a_key():
    bucket = Bucket("s3://id:secret@bucket/run", min_islands=1)
    with pytest.raises(ValueError, match="there is no key") as refusal:
        Site(bucket, 0, name="paris")
    assert "secret" not in str(refusal.value)


def test_a_step_is_not_captured_in_a_cuda_graph(monkeypatch):
    site = Site(alone(), 0).train(1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        site.inner.step()


class Heads(nn.Module):
    def __init__(self, heads=4, temperature=1.0, calls=0):
        super().__init__()
        self.inner, self.heads, self.temperature, self.calls = mlp(), heads, temperature, calls
        self.batch_size = 16 + calls

    def forward(self, x):
        self.calls += 1
        return self.inner(x.view(len(x), self.heads, -1).softmax(-1).flatten(1)) / self.temperature


@pytest.mark.parametrize("setting", ["heads", "temperature", "calls"])
def test_the_numbers_that_forward_reads_must_be_the_same(setting):
    def island(group, rank):
        model = Heads(**{setting: 2 + 6 * rank})
        try:
            return Site(group, rank, model=model).train(3).diloco.round
        except MismatchError as error:
            return error

    ends = in_group(2, island)
    assert ends == [1, 1] if setting == "calls" else f"setting '{setting}'" in str(ends)
