"""The stored form of an island: `SparseDiLoCo.state_dict()`. docs/api.md lists its keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.exchange.team import Team
from diloco_sparse.kernels.marks import MOST
from diloco_sparse.optimizer.ledger import Ledger
from diloco_sparse.optimizer.propose import Source
from diloco_sparse.optimizer.state import RUN_ID_SIZE, State, check_tensors
from diloco_sparse.wire.buffers import digest, pack, unpack

VERSION = 2
"""All versions have the same keys: torch.distributed.checkpoint refuses to load a missing one."""


@dataclass
class Progress:
    """Where the inner loop stands."""

    begun: bool = False
    """Whether the anchor has been taken from the model."""
    steps: int = 0
    """Inner steps since a round was last due."""
    unsent: set[int] = field(default_factory=set)
    """The fragments that have been trained since their last round."""


InFlight = tuple[Source, float]
"""The snapshot and the weight of an overlapped round."""


def save(state: State, progress: Progress, in_flight: InFlight | None) -> dict[str, Any]:
    if state.torn:
        raise RuntimeError(
            "an error cut a commit short, or one is under way: the state is not whole"
        )
    weights = state.weights.items()
    flight: tuple[Any, ...] = ()
    if in_flight is not None:
        source, weight = in_flight
        flight = (
            {w.name: value for w, value in source.weights.items()},
            dict(source.buffers),
            weight,
        )
    shared = state.shared()
    return {
        "version": VERSION,
        "name": state.name,
        **shared,
        # What version 2 adds has to share the keys of version 1: see `VERSION`.
        "ledger": (shared["ledger"], state.run.hex()),
        "residual": {name: w.residual for name, w in weights if w.residual is not None},
        "steps": tuple((name, weight.exponent) for name, weight in weights),
        "budgeted": tuple((name, tuple(w.budgeted.items())) for name, w in weights if w.budgeted),
        "marks": _marks(state),
        "missed": (state.missed, tuple(state.usual)),
        "begun": progress.begun,
        "inner_steps": progress.steps,
        "unsent": tuple(sorted(progress.unsent)),
        "in_flight": flight,
    }


def load(state: State, saved: Mapping[str, Any], *, own: bool) -> tuple[Progress, InFlight | None]:
    """Check all of `saved`, and only then load it. Unless it is this island's `own`, only its
    shared part and its place in the round are taken."""
    if "version" not in saved:
        raise FormatError("this is not the state of a SparseDiLoCo: it has no version")
    if type(version := saved["version"]) is not int or not 1 <= version <= VERSION:
        raise MismatchError(f"the state has format version {version!r}, not 1 to {VERSION}")
    residuals = {n: w.residual for n, w in state.weights.items() if w.residual is not None}
    try:
        saved = _owned(state, _upgraded(saved) if version == 1 else saved)
        ledger_text, run_text = saved["ledger"]
        ledger, run = state.check_shared({**saved, "ledger": ledger_text}), bytes.fromhex(run_text)
        if len(run) not in (0, RUN_ID_SIZE):
            raise ValueError(f"the run's id is {run_text!r}")
        progress = Progress(bool(saved["begun"]), int(saved["inner_steps"]), set(saved["unsent"]))
        missed, usual = int(saved["missed"][0]), [float(norm) for norm in saved["missed"][1]]
        exponents = dict(saved["steps"])
        budgeted = {name: dict(pairs) for name, pairs in saved.get("budgeted", ())}
        # A dense run has no residual, and can go on sparse. The other way would lose updates.
        if held := saved["residual"] if residuals else saved.get("residual"):
            if not residuals:
                raise MismatchError("the state holds a residual, which `dense` would drop")
            check_tensors("residual", held, residuals)
        # Another compressor's state has no marks, and none needs them: they are found again.
        if marks := saved.get("marks") if _marks(state) else None:
            check_tensors("marks", marks, _marks(state))
        in_flight = _in_flight(state, saved) if own and saved["in_flight"] else None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"the state is incomplete or malformed: {error!r}") from None

    with state.changing():
        if own and held:
            for name, residual in residuals.items():
                residual.copy_(held[name])
                state.weights[name].exponent = exponents.get(name)
                state.weights[name].budgeted = budgeted.get(name, {})
            for name, halvings in _marks(state).items() if marks else ():
                halvings.copy_(saved["marks"][name].clamp(0, MOST))
        else:
            state.forget()
        state.missed, state.run, state.active = missed, run, False
        state.usual = usual if own and len(usual) == len(state.usual) else [0.0] * len(state.usual)
        state.load_shared(saved, ledger)
    return progress, in_flight


def _upgraded(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A state of version 1 in the form of version 2.

    Version 1 has no run id, so one is derived from what all of a run's checkpoints have in common:
    the name of its first contributor, and the digest of its frozen parameters and buffers.
    """
    ledger = unpack(bytes.fromhex(saved["ledger"]), Ledger, "ledger")
    founders = [name for name, entry in ledger.items() if entry.slot == 0]
    run = digest(pack([founders, saved["constants"]]))[:RUN_ID_SIZE] if ledger else b""
    return {**saved, "ledger": (saved["ledger"], run.hex()), "missed": (saved["missed"], ())}


def _owned(state: State, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out copies that another rank owns. In version 1, each rank has state for its copy."""

    def owned(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if name not in state.borrowed}

    kept = dict(saved)
    kept |= {key: owned(saved[key]) for key in ("anchor", "residual", "marks") if key in saved}
    if saved["in_flight"]:
        snapshot, *rest = saved["in_flight"]
        kept["in_flight"] = owned(snapshot), *rest
    return kept


def _marks(state: State) -> dict[str, Tensor]:
    return {name: w.marks for name, w in state.weights.items() if w.marks is not None}


def _in_flight(state: State, saved: Mapping[str, Any]) -> InFlight:
    tensors, buffers, weight = saved["in_flight"]
    fragment = state.fragments[saved["round"] % len(state.fragments)]
    check_tensors("snapshot", tensors, {w.name: w.anchor for w in fragment.weights})
    copies = {w: tensors[w.name].to(w.anchor.device, copy=True) for w in fragment.weights}
    buffers = {index: value.to("cpu", copy=True) for index, value in buffers.items()}
    return Source(copies, buffers, snapshot=True), float(weight)


def nest(saved: dict[str, Any], team: Team) -> dict[str, Any]:
    """Give each rank keys of its own, or torch.distributed.checkpoint keeps only one rank's."""
    if team.size == 1:
        return saved
    return {"version": VERSION, "ranks": team.size, f"rank{team.rank}": saved}


def unnest(saved: Mapping[str, Any], team: Team) -> Mapping[str, Any]:
    if not isinstance(saved, Mapping):
        raise FormatError(f"this is not the state of a SparseDiLoCo, but a {type(saved).__name__}")
    if (ranks := saved.get("ranks", 1)) != team.size:
        raise MismatchError(f"the state is of an island with {ranks} ranks, not {team.size}")
    if team.size > 1 and f"rank{team.rank}" not in saved:
        raise MismatchError(f"the state is another rank's: it has nothing for rank {team.rank}")
    return saved if team.size == 1 else unnest(saved[f"rank{team.rank}"], Team())
