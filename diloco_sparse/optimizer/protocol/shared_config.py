"""The settings that islands compare in the handshake. The labels cross the wire as text."""

from collections.abc import Collection, Mapping

import msgspec

from diloco_sparse import naming, shards
from diloco_sparse.compress import Compressor
from diloco_sparse.errors import FormatError
from diloco_sparse.optimizer.fragment.outer import SGD_SETTINGS, Outer, Settings, show
from diloco_sparse.optimizer.protocol import admission
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.optimizer.protocol.quorum import Member, Stage, canonical
from diloco_sparse.optimizer.state.shared import SharedState
from diloco_sparse.wire import payload, pytree
from diloco_sparse.wire.primitives import digest, pack

_FORMAT = "format of updates"
_NOT_IN_VERSION_1 = (
    _FORMAT,
    *(f"compressor's {k}" for k in ("adaptive", "spacings", "displacements")),
)
"""What is not compared with a stored run of format version 1. No update depends on these."""


class SharedConfig(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """One island's settings for one round."""

    fixed: dict[str, str]
    """What must be the same on every island."""
    outer: bytes
    """The outer optimizer's settings, which schedulers change from round to round."""

    @classmethod
    def of(cls, island: Island) -> "SharedConfig":
        skeleton, _ = pytree.flatten(island.shared.fragment.outer.settings())
        return cls(island.fixed_config | _outer_config(island.shared), skeleton)


def fixed_config(
    shared: SharedState, compressor: Compressor, ranks: int, reject_outliers: bool, balance: bool
) -> dict[str, str]:
    """Describe all that would make two islands' rounds differ, except for the outer step."""
    config = {_FORMAT: str(payload.VERSION), "compressor": type(compressor).__name__.lower()}
    for field, value in compressor.settings().items():
        config[f"compressor's {field}"] = repr(value)
    config["number of ranks"] = str(ranks)
    config["number of fragments"] = str(len(shared.fragments))
    for name, param in shared.params.items():
        config[f"shape of {name!r}"] = shards.describe(param.parameter)
    for name, parameter in shared.frozen.items():
        config[f"shape of frozen {name!r}"] = shards.describe(parameter)
    for name, buffer in shared.buffers.items():
        config[f"type of buffer {name!r}"] = f"{buffer.spec.dtype} {list(buffer.spec.shape)}"
    config["order of tensors (digest)"] = digest(pack([*shared.params, *shared.buffers])).hex()
    config["setting reject_outliers"] = str(reject_outliers)
    if balance:
        config["setting balance_steps"] = "True"
    return config


def _outer_config(shared: SharedState) -> dict[str, str]:
    config: dict[str, str] = {}
    for label, outer in _labelled_outers(shared):
        config |= {f"{label} {key}": value for key, value in outer.describe().items()}
        config[f"{label} grouping (digest)"] = digest(pack(list(outer.group_of.values()))).hex()
    return config


def _labelled_outers(shared: SharedState) -> list[tuple[str, Outer]]:
    if len(shared.outers) == 1:
        return [("outer optimizer's", shared.outers[0])]
    return [(f"outer optimizer {index}'s", outer) for index, outer in enumerate(shared.outers)]


def follow_stored_run(shared: SharedState, stored: Mapping[str, str]) -> None:
    """Let a fresh island that was given no outer optimizer take the SGD of a stored run."""
    for label, outer in _labelled_outers(shared):
        if outer.is_own and not shared.ledger and stored.get(f"{label} class") == "SGD":
            texts = {key: stored.get(f"{label} {key}", "").lower() for key in SGD_SETTINGS}
            try:
                outer.follow(
                    {k: msgspec.json.decode(t, type=float | bool) for k, t in texts.items()}
                )
            except msgspec.MsgspecError as error:
                raise FormatError(f"malformed settings of the outer optimizer: {error}") from None


def comparable(configs: Collection[Mapping[str, str]], version: int = 2) -> list[dict[str, str]]:
    """The parts of these fixed configs that count, in a run of this format version."""

    def counts(label: str) -> bool:
        if label.startswith(naming.SETTING):
            return all(label in config for config in configs)
        return version > 1 or label not in _NOT_IN_VERSION_1

    return [{label: text for label, text in each.items() if counts(label)} for each in configs]


def agree(members: list[Member], configs: Mapping[str, SharedConfig]) -> Settings:
    """Refuse islands whose settings differ, and return the outer settings that all will use.

    An island that has finished, or has missed rounds, may have a scheduler that lags. It follows
    the others.
    """

    def lag(member: Member) -> tuple[bool, int]:
        return member.hello.stage > Stage.TRAINING, member.hello.missed

    fixed = comparable([config.fixed for config in configs.values()])
    admission.require_same(members, dict(zip(configs, fixed, strict=True)))
    newest = canonical(members)[0].round
    current = [member for member in members if member.round == newest]
    on_schedule = [member.name for member in current if not any(lag(member))]
    admission.require_same(members, {name: _by_label(configs[name].outer) for name in on_schedule})
    return read_settings(configs[min(current, key=lag).name].outer)


def read_settings(skeleton: bytes) -> Settings:
    """Decode a peer's outer settings."""
    settings = pytree.unflatten(skeleton, {})
    if not isinstance(settings, list) or not all(isinstance(group, dict) for group in settings):
        raise FormatError("malformed outer settings")
    return settings


def _by_label(skeleton: bytes) -> dict[str, str]:
    return {
        f"outer {key} of group {index}": show(value)
        for index, group in enumerate(read_settings(skeleton))
        for key, value in group.items()
    }
