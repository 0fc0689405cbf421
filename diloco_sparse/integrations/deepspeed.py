"""Lets rounds reach the FP32 master weights of DeepSpeed's ZeRO-1, 2 and 3.

ZeRO cuts flat buffers wherever they divide evenly, and a round needs whole rows. So `SparseDiLoCo`
is given a twin of the model, with FP32 parameters that are sharded by rows as under FSDP2. The twin
is filled from the masters before a round reads it, and is passed on once a round has written to it.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from deepspeed import utils, zero
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim import Adam, Optimizer

from diloco_sparse import naming, shards
from diloco_sparse.optimizer.inner import Inner, Schedules
from diloco_sparse.ranks import new_gloo_group

_PLAIN_ZERO = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"


class Masters(Inner):
    """An engine's optimizer as the inner optimizer of `model`, the twin. All ranks act together."""

    def __init__(self, engine: Any) -> None:
        _require_supported(engine)
        self._zero, self._is_stage_3 = engine.optimizer, engine.zero_optimization_stage() == 3
        on_host = engine.zero_cpu_offload()  # Then the GPU has no room to spare for the twin.
        group: Any = new_gloo_group(range(engine.world_size)) if on_host else dist.group.WORLD
        self._mesh = DeviceMesh.from_group(group, "cpu" if on_host else engine.device.type)
        self._step = self._zero.step
        self._twins = {p: self._twin_of(p) for p in engine.module.parameters()}
        self._trained = {p: twin for p, twin in self._twins.items() if p.requires_grad}
        self.model = naming.twin(engine.module, self._twins)
        for twin in self._trained.values():
            twin.grad = twin.detach()  # Only a parameter with a gradient counts as decayed.
        groups = [{"params": [*map(self._twins.get, each)]} for each in _groups(self._zero)]
        self._mirror = Adam(groups)
        """It is never stepped, and has the settings and the state of DeepSpeed's optimizer."""
        self._reflect()
        super().__init__([self._mirror])
        self.schedules = Schedules([self._zero.optimizer])

    def attach(self, before: Callable[[], None], after: Callable[[int, Optimizer], None]) -> None:
        def hooked_step() -> None:
            before()
            self._step()
            if not getattr(self._zero, "overflow", False):
                self._reflect()
                after(1, self._mirror)

        self._zero.step = hooked_step

    def detach(self) -> None:
        self._zero.step = self._step

    def fetch(self) -> None:
        for parameter, twin in self._trained.items():
            twin.detach().copy_(self._rows(utils.safe_get_full_fp32_param(parameter)))

    def store(self, *, frozen: bool = False) -> None:
        """DeepSpeed's setters write only the masters, so this writes the 16-bit weights too."""
        if not self._is_stage_3:  # The twin has the model's own frozen parameters.
            for parameter, twin in self._trained.items():
                utils.safe_set_full_fp32_param(parameter, whole := shards.whole(twin))
                parameter.data.copy_(whole)
            return
        self._zero.checkpoint_event_prologue()  # It drops the weights that have been gathered.
        for parameter, twin in (self._twins if frozen else self._trained).items():
            # The setter of whole tensors fails on a partition that has padding.
            size, flat = parameter.ds_tensor.numel(), shards.whole(twin).flatten()
            part = flat[size * dist.get_rank() :][:size]
            part = nn.functional.pad(part, (0, size - len(part)))
            utils.safe_set_local_fp32_param(parameter, part)
            parameter.ds_tensor.data.copy_(part)
        self._zero.checkpoint_event_epilogue()

    def second_moments(self) -> Callable[[nn.Parameter], Tensor | None]:
        states, found = self._zero.optimizer.state.values(), {}
        if states and all("exp_avg_sq" in state for state in states):
            if not self._is_stage_3:  # ZeRO links only the first group's state to its parameters.
                self._zero._hp_optimizer_states_linked = False
                self._zero._lazy_init_hp_params_optimizer_state()
            for parameter, twin in self._trained.items():
                whole = utils.safe_get_full_optimizer_state(parameter, "exp_avg_sq")
                found[twin] = shards.local(self._rows(whole.float()))
        return found.get

    def _reflect(self) -> None:
        """Show the rates of the last step, and Adam's moments so that they can be reset."""
        optimizer = self._zero.optimizer
        is_adamw = bool(getattr(optimizer, "adam_w_mode", False))  # As DeepSpeed's own Adams say.
        for own, group in zip(self._mirror.param_groups, optimizer.param_groups, strict=True):
            own |= {"decoupled_weight_decay": is_adamw, **group, "params": own["params"]}
        self._mirror.state |= {p: s for p, s in optimizer.state.items() if "exp_avg_sq" in s}

    def _twin_of(self, parameter: Any) -> Any:
        if parameter.requires_grad:
            return nn.Parameter(self._rows(utils.safe_get_full_fp32_param(parameter)))
        if not self._is_stage_3:
            return parameter
        with zero.GatheredParameters(parameter):
            rows = self._rows(parameter.detach())
        if rows.ndim and len(rows) % self._mesh.size() == 0:  # The partition holds the same rows.
            part = parameter.ds_tensor.view(shards.local(rows).shape)
            rows = shards.like(rows, part) if shards.is_sharded(rows) else part
        return nn.Parameter(rows, requires_grad=False)

    def _rows(self, whole: Tensor) -> Tensor:
        """A copy of this rank's rows, as a DTensor if other ranks have the rest."""
        if self._mesh.size() == 1 or whole.ndim == 0:
            return whole.to(self._mesh.device_type, copy=True)
        return distribute_tensor(whole, self._mesh, [Shard(0)], src_data_rank=None)


def _groups(optimizer: Any) -> list[list[nn.Parameter]]:
    """The model's parameters in each of the optimizer's groups, which ZeRO has flattened."""
    if hasattr(optimizer, "trainable_param_groups"):
        return [group["params"] for group in optimizer.trainable_param_groups]
    return list(getattr(optimizer, "bit16_groups", None) or optimizer.bf16_groups)


def _require_supported(engine: Any) -> None:
    """Refuse what has no FP32 masters of the whole model in memory, or keeps further copies."""
    kind = type(engine.optimizer).__name__
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    refused = {
        "ZeRO stage 0": not engine.zero_optimization(),
        f"DeepSpeed's {kind}": kind not in _PLAIN_ZERO,
        "offloading to NVMe": any(each and each.device == "nvme" for each in offloads),
        "bf16_master_weights_and_grads": engine.bf16_master_weights_and_gradients(),
        "fp16_master_weights_and_grads": engine.fp16_master_weights_and_gradients(),
        "zero_quantized_nontrainable_weights": engine.zero_quantized_nontrainable_weights(),
        "DeepCompile": engine.is_deepcompile_enabled(),
        "tensor or pipeline parallelism": engine.seq_dp_world_size != engine.world_size,
        "expert parallelism": engine.has_moe_layers,
        "a schedule-free optimizer": "train_mode" in engine.basic_optimizer.defaults,
    }
    if feature := next(filter(refused.get, refused), None):
        raise ValueError(f"rounds cannot run under {feature}: use ZeRO-1, 2 or 3 without it")
