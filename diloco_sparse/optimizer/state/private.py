"""The state that never leaves its island."""

import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from diloco_sparse.compress import Compressor
from diloco_sparse.compress.base import InnerLoop
from diloco_sparse.compress.chunks import Param
from diloco_sparse.compress.feedback import ErrorFeedback
from diloco_sparse.optimizer.fragment.commit import Accepted, Commit
from diloco_sparse.optimizer.fragment.plan import Participants
from diloco_sparse.optimizer.fragment.propose import Proposal, Proposer
from diloco_sparse.optimizer.fragment.storage import Storage
from diloco_sparse.optimizer.state.ledger import Ledger, last_update, update_id
from diloco_sparse.optimizer.state.shared import SharedState

RUN_ID_SIZE = 8


@dataclass
class Progress:
    """Where the inner loop stands."""

    begun: bool = False
    """Whether the anchor has been taken from the model."""
    steps: int = 0
    """The inner steps since the last round."""
    unsent: set[int] = field(default_factory=set)
    """The indices of the fragments that have been trained since their last round."""
    decays: dict[str, float] = field(default_factory=dict)
    """The share that weight decay has taken of each of their tensors in that time, by name."""

    def note_taken(self, decays: Mapping[str, float]) -> None:
        """Keep only the decay of the steps that came after an update that a round has taken."""
        for name in decays.keys() & self.decays.keys():
            self.decays[name] = (self.decays[name] - decays[name]) / (1 - decays[name] or 1)


class PrivateState:
    """One island's residual, its encoder's state, and what it remembers of the run."""

    def __init__(
        self,
        name: str,
        shared: SharedState,
        compressor: Compressor,
        storage: Storage,
        loop: InnerLoop,
    ) -> None:
        self.name, self._params = name, list(shared.params.values())
        self.feedback = ErrorFeedback(self._params, compressor.error_decay, storage.zeros)
        self.encoder = compressor.encoder(self._params, loop)
        self.proposer = Proposer(self.feedback, self.encoder)
        self.progress = Progress()
        self.run = b""
        """The id of the run, once the islands have met."""
        self.proposed_run = secrets.token_bytes(RUN_ID_SIZE)
        self.batches = ""
        """A digest of the island's data, if no other island may have the same."""
        self.active = False
        """Whether the island has taken a round since it was built or loaded."""
        self.missed = 0
        """How many rounds went by without this island. Its schedulers may be that far behind."""
        self.usual = [0.0] * len(shared.fragments)
        """How far this island usually moves in a round of each fragment."""
        self.participants = Participants({}, 2)
        """Who was in the last attempt at a round, which is the best guess for the next."""
        self.undo_to: bytes | None = None
        """The id of the update before this island's last one, while the last can be undone."""

    def prepare_commit(self, proposal: Proposal, ledger: Ledger) -> Accepted:
        """Learn that a round takes this island's update. Its commit then updates the residual."""
        self.encoder.accept(proposal.encoding)
        self.feedback.begin_update()
        self.undo_to = last_update(ledger, self.name)
        return Accepted(proposal, self.feedback)

    def reconcile(self, shared: SharedState, ledger: Ledger, sent: Iterable[Proposal]) -> None:
        """Make the residual true for the history with this `ledger`, before a heal moves to it.

        The residual is all that the island moved, less what the shared weights took of it. So it
        depends on which of the island's updates that history took last.
        """
        taken = last_update(ledger, self.name)
        if taken == last_update(shared.ledger, self.name):
            return
        pending = {update_id(shared.digest(), proposal.body): proposal for proposal in sent}
        if taken in pending:  # A split round: only the others committed this island's update.
            accepted = self.prepare_commit(pending[taken], shared.ledger)
            Commit(shared.fragment, [], accepted).update_residual()
        elif taken == self.undo_to:  # A fork: only this island committed its last update.
            self.feedback.undo()
        else:  # An old checkpoint, whose residual has been sent since, or a long fork.
            self.reset()
        self.undo_to = None

    def reset(self, params: Collection[Param] | None = None) -> None:
        """Drop the residual and the encoder's state, of some parameters or of all."""
        params = self._params if params is None else params
        self.feedback.reset(params)
        self.encoder.reset(params)
        self.undo_to = None
