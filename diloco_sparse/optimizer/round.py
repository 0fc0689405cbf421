"""One round, tried until it commits.

    propose -> encode -> join -> (heal) -> exchange -> decode -> vote -> commit

Up to the vote nothing changes but through a heal. So that part can run behind the inner steps,
and a failed attempt is simply made again.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import msgspec
import torch

from diloco_sparse.errors import ExchangeError, FormatError, MismatchError, WaitTimeoutError
from diloco_sparse.exchange.group import Group, Traffic
from diloco_sparse.exchange.link import Link
from diloco_sparse.exchange.patience import Patience
from diloco_sparse.optimizer import movement
from diloco_sparse.optimizer.admission import Conflict
from diloco_sparse.optimizer.advice import Advice
from diloco_sparse.optimizer.heal import Heal
from diloco_sparse.optimizer.history import Update
from diloco_sparse.optimizer.inner import Inner
from diloco_sparse.optimizer.meeting import Greeting, Meeting, Stage, Terms, meet
from diloco_sparse.optimizer.movement import Claim, Movement
from diloco_sparse.optimizer.plan import Company, Plan
from diloco_sparse.optimizer.propose import NonFinite, Source
from diloco_sparse.optimizer.ranks import Ranks
from diloco_sparse.optimizer.report import HealKind, RoundReport, Stopwatch
from diloco_sparse.optimizer.share import Share
from diloco_sparse.optimizer.state import Offer, State
from diloco_sparse.optimizer.trade import Trade
from diloco_sparse.wire import tree
from diloco_sparse.wire.buffers import digest

logger = logging.getLogger("diloco_sparse")

_BETWEEN_ATTEMPTS, _GRACE = 0.05, 5.0


class _Deferred(ExchangeError):
    """Every island raises this at the same point, so even a plain process group can go on."""


@dataclass(frozen=True)
class Island:
    """What all of an island's rounds have in common."""

    state: State
    link: Link
    ranks: Ranks
    key: bytes | None
    terms: dict[str, str]
    max_wait: float
    sync_every: int
    reject_outliers: bool
    inner: Inner
    advice: Advice
    report: Callable[[RoundReport], object]
    recover: Callable[[], None]
    """Restarts the model from the shared weights, and rids it of non-finite values."""
    publish: Callable[[], None]
    """Called after a commit, on the member with the lowest name."""
    restarted: Callable[[], None]
    """Called when a heal has replaced the model's weights."""


class _Standing(NamedTuple):
    """What a rank tells the others of its island before an attempt."""

    round: int
    digest: bytes
    weight: float
    trouble: str
    movement: Movement
    run: bytes
    proposed_run: bytes
    reloaded: bool


class _Outcome(NamedTuple):
    """And after it."""

    error: str
    mismatch: bool
    over: bool
    restarted: bool
    outlier: str


@dataclass
class _Attempt:
    clock: Stopwatch = field(default_factory=Stopwatch)
    traffic: Traffic = field(default_factory=Traffic)
    group: Group | None = None
    meeting: Meeting | None = None
    healed: HealKind | None = None
    offer: Offer | None = None
    """This island's, once it is among the updates."""
    updates: list[Update] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    over: bool = False
    """Every island has finished, so there is no round to take."""
    error: Exception | None = None


class Round:
    def __init__(self, island: Island, source: Source | None, weight: float, stage: Stage) -> None:
        """`source` is None if the island has nothing to send."""
        self._island, self._state, self._link = island, island.state, island.link
        self.source, self.weight, self._stage = source, weight, stage
        self.patience = Patience(island.state.name, island.state.round + 1, island.max_wait)
        self._offer: Offer | None = None
        self._sent: dict[tuple[str, ...], Offer] = {}
        """What went out to each set of contributors. Some of them may have committed it."""
        self._trouble = self._outlier = ""
        self._movement = Movement()
        """Of the whole island."""
        self._recovered = self._restarted = False
        self.healing = False
        self._ahead: Future[_Attempt] | None = None

    @property
    def in_flight(self) -> bool:
        """Whether the update was made from a snapshot, and so stays valid as training goes on."""
        return self.source is not None and self.source.snapshot

    def launch(self) -> None:
        """Make the first attempt on another thread, while training goes on."""
        if self._ahead is not None:
            return
        ahead = self._ahead = Future[_Attempt]()
        terms = self._terms()
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def work() -> None:
            try:
                if device is not None:  # Each thread has its own.
                    torch.cuda.set_device(device)
                ahead.set_result(self._attempt(terms, ahead=True))
            except BaseException as error:
                ahead.set_exception(error)

        threading.Thread(target=work, name="diloco-sparse-round", daemon=True).start()

    def pause(self) -> None:
        """Stop an attempt that runs ahead, if it is waiting for islands. `complete` can go on."""
        if (ahead := self._ahead) is not None:
            self.patience.interrupted = True
            # One that has met the others is left to end, and is kept: they may commit it.
            if wait([ahead], _GRACE).done and (ahead.exception() or not ahead.result().group):
                self._ahead = None
        self.patience.interrupted = False

    def complete(self, alpha: float, committed: Callable[[], None]) -> bool:
        """Try until the round commits, and return True; or False if every island is done."""
        self.patience.start()
        while True:
            started = time.perf_counter()
            attempt = self._ahead.result() if self._ahead else self._attempt(self._terms())
            self._ahead = None
            self._recover()
            self._compare_outcomes(attempt)
            if attempt.over and attempt.group is not None:
                attempt.group.linger()
                return False
            number, index = self._state.round + 1, self._state.fragment_index
            if self._vote(attempt):
                with attempt.clock("commit"), self._state.changing():
                    with self._island.inner.following():
                        self._commit(attempt, alpha)
                        self._island.ranks.refresh(index)
                    committed()
            try:
                first = attempt.meeting and attempt.meeting.members[0].name
                if attempt.error is None and first == self._state.name:
                    self._island.publish()
            finally:  # The round stands even if it cannot be published.
                self._island.report(self._report(attempt, number, index, started))
            if attempt.error is None:
                return True
            passing = ExchangeError | FormatError if self._link.survives_faults else _Deferred
            if not isinstance(attempt.error, passing):
                raise attempt.error
            logger.warning("round %d failed on %r: %s", number, self._state.name, attempt.error)
            with self._link.team.giving_up_together():
                self.patience.check(f"an attempt that works; the last ended with: {attempt.error}")
            time.sleep(_BETWEEN_ATTEMPTS)

    def _attempt(self, terms: Terms, *, ahead: bool = False) -> _Attempt:
        attempt, state = _Attempt(), self._state
        # Before joining, since the others' timeouts run from then on. So the company is a guess.
        guess = state.company._replace(weights={state.name: self.weight, **state.company.weights})
        self._prepare(state.fragment.plan(guess, state.ledger), attempt.clock)
        greeting = self._greeting(ahead)
        if not ahead:
            self._recover()
        try:
            with attempt.clock("join"):
                group = attempt.group = self._link.join(state.round, self.patience)
                group.traffic = attempt.traffic
                meeting = attempt.meeting = self._meet(group, greeting, terms)
            if meeting.laggards:
                with attempt.clock("heal"):
                    self._heal(group, meeting, attempt)
            attempt.over = all(member.greeting.stage is Stage.DONE for member in meeting.members)
            if not attempt.over:
                self._exchange(group, meeting, attempt)
        except Conflict as conflict:
            attempt.error = self._part_ways(group, conflict)
        except (ExchangeError, FormatError, MismatchError, WaitTimeoutError) as error:
            attempt.error = error
        return attempt

    def _part_ways(self, group: Group, conflict: Conflict) -> Exception:
        """The error of this island: a final one if it has to leave, or else one to retry after."""
        group.linger()
        self._link.dismiss(conflict.refused)
        if group.rank in conflict.refused or not self._link.survives_faults:
            return MismatchError(str(conflict))
        names = ", ".join(map(repr, sorted(conflict.refused.values())))
        return ExchangeError(f"the run goes on without {names}, because {conflict}")

    def _prepare(self, plan: Plan, clock: Stopwatch) -> None:
        state, fragment = self._state, self._state.fragment
        seat = fragment.seat(plan, state.name)
        if self.source is None or (self._offer and self._offer.proposal.seat == seat):
            return
        try:
            with clock("propose"):
                proposal = fragment.propose(self.source, seat, state.turn)
        except NonFinite as error:
            self.source, self._trouble = None, str(error)[:1024]
            return
        with clock("encode"):
            self._offer = Offer(proposal, proposal.payload, fragment.encode(proposal.payload))

    def _recover(self) -> None:
        if (self._trouble or self._outlier) and not self._recovered:
            self._recovered = self._restarted = True
            self._island.recover()
            if self._outlier:
                self._island.inner.reset()

    def _terms(self) -> Terms:
        return Terms(self._island.terms, tree.flatten(self._state.fragment.outer.settings())[0])

    def _greeting(self, ahead: bool) -> Greeting:
        """The island's ranks send together or sit out together, with the mean of their weights."""
        state = self._state
        mine = _Standing(
            round=state.round,
            digest=state.digest(),
            weight=self.weight * bool(self._offer),
            trouble=self._trouble,
            movement=self._offer.proposal.movement if self._offer else Movement(),
            run=state.run,
            proposed_run=state.proposed_run,
            reloaded=state.reloaded,
        )
        rounds, digests, weights, troubles, movements, runs, proposed_runs, reloads = zip(
            *self._link.team.gather(mine, _Standing), strict=True
        )
        if trouble := max(troubles):
            self.source, self._offer, self._trouble = None, None, trouble
        weight = sum(weights) / len(weights) if all(weights) else 0.0
        team = (min(rounds), digest(*digests)[:8]) if len(rounds) > 1 else None
        self._movement = movement.combine(movements) if weight else Movement()
        return Greeting(
            weight=weight,
            stage=self._stage,
            ahead=ahead,
            trouble=trouble,
            missed=state.missed,
            constants=state.constants[:8],
            team=team,
            run=max(runs) or proposed_runs[0],
            joined=any(runs),
            reloaded=any(reloads),
            claim=self._claim().pack(),
        )

    def _claim(self) -> Claim:
        usual = self._state.usual[self._state.fragment_index]
        claim = movement.claim(self._movement, usual, self._island.sync_every)
        return claim if self._island.reject_outliers else claim._replace(tolerance=math.inf)

    def _compare_outcomes(self, attempt: _Attempt) -> None:
        """An attempt that failed on one of the island's ranks has failed on all."""
        error = attempt.error
        mismatch = isinstance(error, MismatchError)
        mine = _Outcome(str(error or ""), mismatch, attempt.over, self._restarted, self._outlier)
        outcomes, self._restarted = self._link.team.gather(mine, _Outcome), False
        if outlier := max(outcome.outlier for outcome in outcomes):  # Some may not have heard.
            self.source, self._offer, self._outlier = None, None, outlier
            self._recover()
            self._restarted = False
        if any(outcome.restarted for outcome in outcomes):
            self._island.ranks.refresh(frozen=True)
            self._island.restarted()
        worst = max(outcomes, key=lambda outcome: (outcome.mismatch, bool(outcome.error)))
        attempt.over = all(outcome.over for outcome in outcomes)
        if worst.mismatch > mismatch or (worst.error and error is None):
            kind = MismatchError if worst.mismatch else ExchangeError
            attempt.error = kind(f"on another rank: {worst.error}")

    def _meet(self, group: Group, greeting: Greeting, terms: Terms) -> Meeting:
        if self._link.spare:
            greeting = msgspec.structs.replace(greeting, weight=0.0)
        state = self._state
        place = state.place("greeting", part=state.seniority.value)
        meeting = meet(group, place, greeting, terms, self._island.key, self._require_room)
        state.run = meeting.run
        self._link.met([member.name for member in meeting.members])
        for member in meeting.members:
            if member.greeting.trouble:
                logger.warning(
                    "%r sits out round %d: it has non-finite values in %r",
                    member.name,
                    member.place.round + 1,
                    member.greeting.trouble,
                )
        for name, ratio in meeting.outliers.items():
            cause = f"its update is an outlier, {ratio:.3g} times the size of its peers'"
            logger.warning("%r sits out round %d: %s", name, state.round + 1, cause)
            if name == state.name:
                self.source, self._offer, self._outlier = None, None, cause
        return meeting

    def _require_room(self, meeting: Meeting) -> None:
        """Check every fragment's budget: for this round, and for those in which newcomers send."""
        count = len(meeting.members)
        now = {member.name: member.greeting.weight for member in meeting.contributors}
        joining = dict.fromkeys((m.name for m in meeting.laggards), max(now.values(), default=1.0))
        for fragment, weights in product(self._state.fragments, (now, now | joining)):
            if fragment.budget is not None:
                relayed = fragment.plan(Company(weights, count), {}).relayed
                fragment.budget.require(weights, count - 1, relayed)

    def _heal(self, group: Group, meeting: Meeting, attempt: _Attempt) -> None:
        if any(member.greeting.ahead for member in meeting.members):
            names = ", ".join(repr(member.name) for member in meeting.laggards)
            raise _Deferred(f"{names} must be healed first, which waits for the inner steps")
        heal = Heal(self._state, self._link, meeting, self._island.key)
        self.healing = True
        try:
            if (received := heal.transfer(group)) is not None:
                # After a restart, the offer that is made again may be the one that went out.
                offers = filter(None, [*self._sent.values(), self._offer])
                attempt.healed = heal.apply(received, offers, self._drop_update)
        finally:
            self.healing = False

    def _drop_update(self) -> None:
        """It was made against weights that are gone."""
        self.source, self._offer, self._sent = None, None, {}
        self._restarted = True

    def _exchange(self, group: Group, meeting: Meeting, attempt: _Attempt) -> None:
        state, clock, offer = self._state, attempt.clock, None
        weights = {member.name: member.greeting.weight for member in meeting.contributors}
        state.company = Company(weights, len(meeting.members))
        plan = state.fragment.plan(state.company, state.ledger)
        if state.name in weights:
            self._prepare(plan, clock)
            assert self._offer is not None
            offer = self._offer
        trade = Trade(state, group, meeting, self._island.key, clock)
        attempt.offer = trade.relay(plan, offer) if plan.relayed else offer
        if attempt.offer is not None:
            self._sent[tuple(weights)] = attempt.offer
        attempt.updates = trade.gather(attempt.offer)
        with clock("decode"):
            attempt.shares = state.shares(attempt.updates, attempt.offer)

    def _vote(self, attempt: _Attempt) -> bool:
        if attempt.group is not None:
            with attempt.clock("vote"):
                if not self._link.vote(attempt.error) and attempt.error is None:
                    attempt.error = ExchangeError("the Manager voted against the round")
        return attempt.error is None

    def _commit(self, attempt: _Attempt, alpha: float) -> None:
        assert attempt.meeting is not None
        state, index = self._state, self._state.fragment_index
        with state.fragment.outer.using(attempt.meeting.settings):
            state.commit(attempt.updates, attempt.shares, attempt.offer, alpha)
        state.active = True
        if attempt.offer is not None:
            state.usual[index] = movement.remember(state.usual[index], self._movement)
        self._island.advice.consider(state, attempt.meeting)

    def _report(self, attempt: _Attempt, number: int, index: int, started: float) -> RoundReport:
        fragment, offer = self._state.fragments[index], attempt.offer and self._offer
        islands = len(attempt.meeting.members) if attempt.meeting else 0
        dense = sum(w.anchor.numel() * w.parameter.element_size() for w in fragment.weights)
        trouble = f"non-finite values in {self._trouble!r}" if self._trouble else self._outlier
        return RoundReport(
            round=number,
            fragment=index,
            committed=attempt.error is None,
            islands=islands,
            contributors=() if attempt.error else tuple(u.island for u in attempt.updates),
            density=fragment.density(offer.proposal.payload) if offer else 0.0,
            payload_bytes=len(offer.body) if offer else 0,
            bytes_sent=attempt.traffic.sent,
            bytes_received=attempt.traffic.received,
            dense_bytes=4 * dense * (islands - 1) // islands if islands else 0,
            residual_norm=self._state.residual_norm,
            seconds=attempt.clock.seconds,
            blocked_seconds=time.perf_counter() - started,
            healed=attempt.healed,
            error=str(attempt.error) if attempt.error else trouble or None,
        )
