"""Works out where training starts from: the model as it is, a checkpoint, or loaded weights."""

import logging
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from diloco_sparse.compress.sampling import sample
from diloco_sparse.errors import MismatchError
from diloco_sparse.optimizer.fragment import movement
from diloco_sparse.optimizer.loop.live_model import LiveModel
from diloco_sparse.optimizer.state.guard import Guard
from diloco_sparse.optimizer.state.private import PrivateState
from diloco_sparse.optimizer.state.shared import SharedState

logger = logging.getLogger("diloco_sparse")


class Loads:
    """Keeps weights that were loaded from passing for training, which the outer step amplifies."""

    def __init__(
        self,
        model: LiveModel,
        shared: SharedState,
        private: PrivateState,
        guard: Guard,
        alpha: float,
    ) -> None:
        self._model, self._watch, self._alpha = model, model.watch, alpha
        self._shared, self._private, self._guard = shared, private, guard
        self._resumed = self._with_its_model = False
        """Whether a state was loaded since the last inner step, and whether after its model."""
        self._untrained, self._as_newcomer = b"", False

    def begin(self, first_round: int) -> None:
        """Take the model as the start. This waits for the first step, so that late loads count."""
        self._watch.require_same_parameters()
        self._shared.capture(first_round)
        self._private.progress.begun = True
        self._follow_loads()
        self._watch.unmark()

    def note_resume(self, untrained: bytes, as_newcomer: bool) -> None:
        """Learn that a state was loaded, whose model had this `untrained_digest`."""
        self._untrained, self._as_newcomer = untrained, as_newcomer
        self._resumed = self._private.progress.begun
        if self._resumed:
            self._follow_loads()
            self._with_its_model = not self._alpha and self._model_fits_state()
        self._watch.unmark()

    def check(self, *, in_round: bool) -> None:
        """Before an inner step, deal with whatever has been loaded since the last one."""
        if self._resumed:
            self._check_resumed_model()
        if loaded := self._watch.changed():
            if self._private.progress.unsent or in_round:
                raise RuntimeError(
                    f"parameter {next(iter(loaded.values()))!r} was loaded in the middle of "
                    "training. Call finish() on every island before you load new weights, or load "
                    "the state of SparseDiLoCo that was saved with them"
                )
            self._start_from(loaded)
        self._watch.unmark()

    def _follow_loads(self) -> None:
        for buffer in self._shared.buffers.values():
            buffer.start()
        self._watch.follow_loads()

    def _start_from(self, loaded: Mapping[Tensor, str]) -> None:
        """Take loaded parameters as a new start, without the old one's residual and momentum."""
        self._watch.require_same_parameters()
        differing = {
            param
            for param in self._shared.params.values()
            if param.parameter in loaded
            and not torch.equal(param.local, param.anchor.to(param.local))
        }
        if not differing:
            return
        with self._guard.changing():
            self._shared.recapture(differing)
            self._private.reset(differing)
            self._private.usual = [0.0] * len(self._private.usual)
        self._model.inner.rebase()
        logger.warning("%r starts again from weights that were loaded", self._private.name)

    def _check_resumed_model(self) -> None:
        """Refuse a model that was not saved with the state. A newcomer takes the shared weights."""
        # After a resume that was complete, another load is a new start and no part of the resume.
        complete = self._with_its_model and not self._private.progress.unsent
        self._shared.hash_frozen(always=True)
        fitted = complete or (self._with_its_model and not self._watch.changed())
        flaw = "" if fitted or self._model_fits_state() else "trained"
        if self._shared.frozen and self._untrained not in (b"", self._shared.untrained_digest()):
            flaw = "frozen"
        flaws = set(self._model.ownership.ranks.all_gather(flaw, str)) - {""}
        if "frozen" in flaws:
            raise MismatchError(
                "the model's frozen parameters are not those with which the state of SparseDiLoCo "
                "was saved. Load the same base model, in the same dtype"
            )
        if flaws and not self._as_newcomer:
            raise MismatchError(
                "the model does not hold the weights that were saved with the state of "
                "SparseDiLoCo. Load them too, or load the state with as_newcomer=True, which gives "
                "the model the shared weights"
            )
        self._resumed = False
        if not complete:
            self._watch.unmark()
        if flaws:
            self._model.restart()

    def _model_fits_state(self) -> bool:
        """Whether the model can be the one that was saved with the state, judged by a sample."""
        samples = sample(list(self._shared.params.values()))
        if self._private.progress.unsent or self._alpha:
            usual = math.hypot(*self._private.usual)
            return movement.tolerance(movement.measure(samples), usual) == math.inf
        # Right after a round the model holds the anchor, though it may have been saved in 16 bits.
        return all(
            (abs(each.movement) <= 2**-7 * abs(each.anchor) + 2**-24).all()
            for each in samples.values()
        )
