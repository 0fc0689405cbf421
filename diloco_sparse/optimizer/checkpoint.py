"""The stored form of an island, `SparseDiLoCo.state_dict()`, in all its versions."""

from collections.abc import Mapping
from typing import Any

import msgspec
from torch import Tensor

from diloco_sparse.compress.surplus import Preparation
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels.table import Tensors
from diloco_sparse.optimizer.fragment import LocalWeights
from diloco_sparse.optimizer.island import Island
from diloco_sparse.optimizer.pace import StepPlan
from diloco_sparse.optimizer.propose import OwnUpdate
from diloco_sparse.optimizer.state import Ledger, Progress
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport.quorum import RUN_ID_SIZE
from diloco_sparse.wire.primitives import digest, pack, unpack
from diloco_sparse.wire.pytree import check_tensors

VERSION = 4
"""No version adds a key: torch.distributed.checkpoint refuses to load a missing one."""


def save(island: Island, in_flight: OwnUpdate | None) -> dict[str, Any]:
    """This rank's state. `in_flight` is the update of an overlapped round that is under way."""
    if not island.guard.consistent:
        raise RuntimeError(
            "an error cut a commit short, or one is under way: the state is not whole"
        )
    private, shared = island.private, island.shared.state_dict()
    plan = tuple(msgspec.to_builtins(island.balance.plan))
    snapshot: tuple[Any, ...] = ()
    if in_flight is not None and (local := in_flight.local) is not None:
        (fragment := island.shared.fragment).storage.wait()
        flat = fragment.storage.snapshot(fragment.layout.length)
        weights = {param.name: param.view(flat) for param in fragment.params}
        snapshot = weights, dict(local.buffers), in_flight.weight, local.preparation.save()
    return {
        "version": VERSION,
        "name": private.name,
        **shared,
        # What later versions add has to share the keys of version 1: see `VERSION`.
        "ledger": (shared["ledger"], private.run.hex(), island.shared.untrained_digest().hex()),
        "missed": (private.missed, tuple(private.usual), plan, dict(private.progress.decays)),
        "residual": private.held_back(),
        "begun": private.progress.begun,
        "inner_steps": private.progress.steps,
        "unsent": tuple(sorted(private.progress.unsent)),
        "in_flight": snapshot,
        "steps": tuple(private.compressor_state.items()),
    }


def load(
    island: Island, saved: Mapping[str, Any], *, own: bool, as_newcomer: bool
) -> tuple[tuple[LocalWeights, float] | None, bytes]:
    """Check all of `saved`, and only then load it.

    Unless the state is this island's `own`, only its shared part and its progress are taken.
    At a fork, another run's state leaves the island untrained, to take the fork's snapshot.
    Returns what was in flight, and the model's `untrained_digest` if that is known.
    """
    if "version" not in saved:
        raise FormatError("this is not the state of a SparseDiLoCo: it has no version")
    if type(version := saved["version"]) is not int or not 1 <= version <= VERSION:
        raise MismatchError(f"the state has format version {version!r}, not 1 to {VERSION}")
    shared, private, rewind = island.shared, island.private, None
    fork = island.transport.fork(island.key)
    try:
        for upgrade in (_from_version_1, _from_version_2, _from_version_3)[version - 1 :]:
            saved = upgrade(saved)
        saved = _without_borrowed(island, saved)
        reached = saved["round"] + saved["inner_steps"] / island.balance.period
        if fork and reached and saved["ledger"][1] != fork[0].hex():
            rewind, saved = fork[1] / reached, _untrained(island, saved)
        ledger_text, run_text, untrained_text = saved["ledger"]
        untrained = bytes.fromhex(untrained_text)
        ledger, run = shared.check({**saved, "ledger": ledger_text}), bytes.fromhex(run_text)
        if len(run) not in (0, RUN_ID_SIZE):
            raise ValueError(f"the run's id is {run_text!r}")
        missed, usual, plan, decays = saved["missed"]
        missed, usual = int(missed), [float(norm) for norm in usual]
        plan = msgspec.convert(plan, StepPlan) if own else StepPlan()
        progress = Progress(bool(saved["begun"]), int(saved["inner_steps"]), set(saved["unsent"]))
        progress.decays = {name: float(decay) for name, decay in decays.items()}
        residuals = _checked_residuals(island, saved)
        steps = shared.fragment.compressor.read_state(dict(saved["steps"]))
        in_flight = _in_flight(island, saved) if own and saved["in_flight"] else None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"the state is incomplete or malformed: {error!r}") from None
    if not (own or as_newcomer):
        raise MismatchError(
            f"the state is that of {saved.get('name')!r}, not of {private.name!r}. Load this "
            "island's own, or pass as_newcomer=True to take only what all islands share"
        )

    with island.guard.changing():
        if own and residuals:
            private.hold_back(residuals)
            private.compressor_state = dict(steps)
        else:
            private.reset(shared.params)
        if not own or len(usual) != len(private.usual):
            usual = [0.0] * len(private.usual)
        private.progress, private.missed, private.usual = progress, missed, usual
        private.run, private.active, private.undo_to = run, False, None
        private.rewind = rewind
        private.restored, island.balance.plan = bool(ledger), plan
        island.late_work.aside, island.late_work.has_met = None, False
        shared.load(saved, ledger)
        if in_flight is not None:
            weights = shared.fragment.copy_of(in_flight[0].weights)
            shared.fragment.storage.wait()
            in_flight = in_flight[0]._replace(weights=weights), in_flight[1]
    return in_flight, untrained


def nest(saved: dict[str, Any], ranks: RankGroup) -> dict[str, Any]:
    """Give each rank keys of its own, or torch.distributed.checkpoint keeps only one rank's."""
    if ranks.size == 1:
        return saved
    return {"version": VERSION, "ranks": ranks.size, f"rank{ranks.rank}": saved}


def unnest(saved: Mapping[str, Any], island: Island) -> Mapping[str, Any]:
    """This rank's part of what `nest` returned, or of all that another number of ranks did."""
    if not isinstance(saved, Mapping):
        raise FormatError(f"this is not the state of a SparseDiLoCo, but a {type(saved).__name__}")
    if saved.get("ranks", 1) != (ranks := island.ranks).size:
        return recut(saved, island)
    if ranks.size > 1 and f"rank{ranks.rank}" not in saved:
        raise MismatchError(f"the state is another rank's: it has nothing for rank {ranks.rank}")
    return saved if ranks.size == 1 else saved[f"rank{ranks.rank}"]


def recut(saved: Mapping[str, Any], island: Island) -> dict[str, Any]:
    """This rank's part of the merged states of ranks that divided the model in another way."""
    size = saved.get("ranks", 1)
    states: Any = [saved.get(f"rank{rank}") for rank in range(size)] if size > 1 else [saved]
    is_whole = all(state and state.get("version") == VERSION for state in states)
    why = island.whole.obstacle or "merge all their states by `|`" * (not is_whole)
    if not why and len({state["constants"] for state in states}) > 1:
        why = "its run pairs ranks, so first go on with that number at a new path"
    if why:
        raise MismatchError(f"the state is of {size} ranks, not {island.ranks.size}: {why}")
    state = island.whole.cut(states, states.__getitem__)
    state["steps"] = [entry for each in states for entry in each["steps"]]
    # An update under way is made anew. The digest of the frozen shards no longer applies.
    return state | {"in_flight": (), "ledger": (*state["ledger"][:2], "")}


def _from_version_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A state of version 1 in the form of version 2.

    Version 1 has no run id, so one is derived from what all of a run's checkpoints have in common:
    the name of its first contributor, and the digest of its frozen parameters and buffers.
    """
    ledger = unpack(bytes.fromhex(saved["ledger"]), Ledger, "ledger")
    founders = [name for name, entry in ledger.items() if entry.slot == 0]
    run = digest(pack([founders, saved["constants"]]))[:RUN_ID_SIZE] if ledger else b""
    return {**saved, "ledger": (saved["ledger"], run.hex()), "missed": (saved["missed"], ())}


def _from_version_2(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A state of version 2, which has no plan of steps and knows no own outer step."""
    in_flight = saved["in_flight"] and (*saved["in_flight"], Preparation().save())
    return {**saved, "missed": (*saved["missed"], (), {}), "in_flight": in_flight}


def _from_version_3(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Version 3 has only the digest from the start, which holds while no buffer has changed."""
    unchanged = all(value is None for *_, value in saved["buffers"])
    return {**saved, "ledger": (*saved["ledger"], saved["constants"] * unchanged)}


def _without_borrowed(island: Island, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out copies that another rank owns. In version 1, each rank has state for its copy."""

    def owned(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: t for name, t in tensors.items() if name not in island.shared.borrowed}

    kept = {**saved, **{key: owned(saved[key]) for key in ("anchor", "residual") if key in saved}}
    if saved["in_flight"]:
        snapshot, *rest = saved["in_flight"]
        kept["in_flight"] = owned(snapshot), *rest
    return kept


def _untrained(island: Island, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A state without its history, and without all that it has yet to send."""
    history = {"round": 0, "ledger": (pack({}).hex(), "", saved["ledger"][2])}
    history |= {"outer": island.shared.state_dict()["outer"], "missed": (0, (), (), {})}
    unsent = {"residual": {}, "steps": (), "inner_steps": 0, "unsent": (), "in_flight": ()}
    return {**saved, **history, **unsent}


def _checked_residuals(island: Island, saved: Mapping[str, Any]) -> Mapping[str, Tensor]:
    """A dense run has no residual, and can go on sparse. The other way would lose updates."""
    own = island.private.held_back()
    residuals: Mapping[str, Tensor] = saved["residual"] if own else saved.get("residual", {})
    if residuals and not own:
        raise MismatchError("the state holds a residual, which `dense` would drop")
    if residuals:
        check_tensors("residual", residuals, own)
    return residuals


def _in_flight(island: Island, saved: Mapping[str, Any]) -> tuple[LocalWeights, float]:
    tensors, buffers, weight, preparation = saved["in_flight"]
    fragment = island.shared.fragments[saved["round"] % len(island.shared.fragments)]
    check_tensors("snapshot", tensors, {param.name: param.anchor for param in fragment.params})
    weights = Tensors([tensors[param.name] for param in fragment.layout.params])
    buffers = {index: value.to("cpu", copy=True) for index, value in buffers.items()}
    preparation = Preparation.load(preparation, fragment.layout)
    return LocalWeights(weights, buffers, True, preparation), float(weight)
