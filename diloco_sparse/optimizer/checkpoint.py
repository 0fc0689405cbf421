"""The stored form of an island: `SparseDiLoCo.state_dict()`. docs/api.md lists its keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.exchange.team import Team
from diloco_sparse.kernels.marks import MOST
from diloco_sparse.optimizer.propose import Source
from diloco_sparse.optimizer.state import State, check_tensors

VERSION = 1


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
    return {
        "version": VERSION,
        "name": state.name,
        **state.shared(),
        "residual": {name: w.residual for name, w in weights if w.residual is not None},
        "steps": tuple((name, weight.exponent) for name, weight in weights),
        "budgeted": tuple((name, tuple(w.budgeted.items())) for name, w in weights if w.budgeted),
        "marks": _marks(state),
        "missed": state.missed,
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
    if saved["version"] != VERSION:
        raise MismatchError(f"the state has format version {saved['version']!r}, not {VERSION}")
    residuals = {n: w.residual for n, w in state.weights.items() if w.residual is not None}
    try:
        ledger = state.check_shared(saved)
        progress = Progress(bool(saved["begun"]), int(saved["inner_steps"]), set(saved["unsent"]))
        missed, exponents = int(saved["missed"]), dict(saved["steps"])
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
    except (AttributeError, KeyError, TypeError, ValueError) as error:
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
        state.missed = missed
        state.load_shared(saved, ledger)
    return progress, in_flight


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
    if (ranks := saved.get("ranks", 1)) != team.size:
        raise MismatchError(f"the state is of an island with {ranks} ranks, not {team.size}")
    if team.size > 1 and f"rank{team.rank}" not in saved:
        raise MismatchError(f"the state is another rank's: it has nothing for rank {team.rank}")
    own: Mapping[str, Any] = saved if team.size == 1 else saved[f"rank{team.rank}"]
    return own
