"""One round, tried until it commits.

    propose -> decide -> vote -> commit

Up to the vote nothing changes the anchor or the residual. So that part can run behind the inner
steps, and a failed attempt is simply made again. An island that is behind catches up in place of
the commit, and comes to the round anew.
"""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial

from diloco_sparse import errors
from diloco_sparse.compress.surplus import NonFinite, Preparation
from diloco_sparse.errors import DiLoCoError, ExchangeError, FormatError, WaitTimeoutError, logger
from diloco_sparse.optimizer.fragment import LocalWeights
from diloco_sparse.optimizer.island import Island
from diloco_sparse.optimizer.propose import Movement, OwnUpdate
from diloco_sparse.optimizer.report import RoundReport
from diloco_sparse.optimizer.statistics import Training
from diloco_sparse.transport.base import Behind, Deadline, Ended, Outcome, Record
from diloco_sparse.transport.quorum import Hello, Member, Quorum, Seniority, Stage, Terms, tag
from diloco_sparse.wire.primitives import digest

_BETWEEN_ATTEMPTS, _PAUSE_SECONDS = 0.05, 5.0
_MOST_SAT_OUT = 5
"""An island stops once so many of its updates in a row were bad: that is no accident."""
_BYTES_PER_CHANGE = 16
"""Under a budget, one level of a row may change for each of this many spare bytes."""
_ERROR_TO_WEIGHTS, _NOISY_ROUNDS = 0.2, 5


class Round:
    """This island's part in the next round. All of its ranks act as one."""

    def __init__(
        self, island: Island, stage: Stage, local: LocalWeights | None = None, weight: float = 0.0
    ) -> None:
        self._island, self._stage, self._transport = island, stage, island.transport
        self._shared, self._private = island.shared, island.private
        self.own = own = OwnUpdate(island.shared, island.private, local, weight)
        own.clock, own.pace = island.clock, island.balance.pace()
        own.spare_seconds = island.balance.spare_seconds
        self.deadline = Deadline(island.name, island.shared.round + 1, island.options.max_wait)
        self.background: Future[Outcome | Exception] | None = None
        self.outcome: Outcome | None = None
        self._nonfinite_tensor, self._has_recovered, self._blocked_since = "", False, 0.0

    def attempts(self, alpha: float) -> Iterator[Exception | None]:
        """Try until the round has an `outcome`. Yield each failure, and None after the commit."""
        island, self._blocked_since = self._island, time.perf_counter()
        while True:
            match result := self._vote():
                case Record():
                    self._commit(result, alpha)
                    yield None
                    return self._require_sound_island()
                case Ended():
                    self.outcome = result
                    island.clock.reset()
                    return island.follow_plans(result.quorum.outlooks)
                case Behind():
                    if island.catch_up(self.own, self.deadline) or self._transport.has_log:
                        self.outcome = result
                        return None
                    cause = "another island's heal"
                case _:
                    yield result
                    is_passing = isinstance(result, ExchangeError | FormatError)
                    if not (is_passing and self._transport.survives_faults):
                        raise result
                    round = island.shared.round + 1
                    logger.warning("round %d failed on %r: %s", round, island.name, result)
                    cause = f"an attempt that works; the last ended with: {result}"
                    time.sleep(_BETWEEN_ATTEMPTS)
            with island.ranks.failing_together():
                self.deadline.check(cause)

    def _attempt(self, terms: Terms, *, overlapping: bool = False) -> Outcome | Exception:
        """Everything up to the vote."""
        own, own.quorum, self._shared.fragment.decoded = self.own, Quorum(), {}
        try:
            own.prepare()  # First, because the others' timeouts run once this island joins.
        except NonFinite as error:
            self._nonfinite_tensor = str(error)[:1024]
        own.member = self._agree_on_hello(terms, overlapping)
        if not overlapping:
            self._recover()
        try:
            outcome = self._transport.decide(self._island, own, self.deadline)
        except (ExchangeError, FormatError, errors.MismatchError, WaitTimeoutError) as error:
            return error
        if isinstance(outcome, Record):
            with own.clock("decode"):
                own.anticipate(outcome.updates)
        return outcome

    def _vote(self) -> Outcome | Exception:
        """The result of the next attempt. One that failed on any rank fails on all."""
        island, background = self._island, self.background
        result = background.result() if background else self._attempt(island.terms())
        self.background = None
        self._recover()
        result = island.ranks.worst(result if isinstance(result, Exception) else None) or result
        with island.clock("vote"):
            if self._transport.vote(result) or isinstance(result, Exception):
                return result
        return ExchangeError("the Manager voted against the round")

    def _commit(self, record: Record, alpha: float) -> None:
        """Take the outer step, update the residual, and restart the model from the new anchor."""
        island, own, quorum = self._island, self.own, record.quorum
        shared, private, index = island.shared, island.private, island.shared.fragment_index
        for member in quorum.members:
            if cause := _why_it_sits_out(member, quorum):
                logger.warning("%r sits out round %d: %s", member.name, shared.round + 1, cause)
        if island.name in quorum.outliers:
            self._sit_out_as_outlier()
        contributes = any(update.island == island.name for update in record.updates)
        is_bad = bool(self._nonfinite_tensor) or island.name in quorum.outliers
        shared.fragment.make_room()
        with island.clock("commit"), island.guard.changing():
            with island.model.committing(index):
                island.apply(record, own, alpha, live=True)
            private.progress.steps %= island.balance.period
            if not (contributes and own.in_flight and island.options.max_staleness != 0):
                private.progress.unsent.discard(index)
                if not private.loop.alpha:
                    island.model.note_restart(shared.fragments[index].params)
            private.sat_out[index] = 0 if contributes else private.sat_out[index] + is_bad
            island.balance.follow(island.name, quorum.paces)
            island.follow_plans(quorum.outlooks)
            private.active = island.late_work.has_met = True
            self.outcome, own.quorum, own.local = record, quorum, None
        self._transport.note_commit()

    def _agree_on_hello(self, terms: Terms, overlapping: bool) -> Member:
        """What the whole island says. If one rank has non-finite values, all withdraw."""
        island, own, shared, private = self._island, self.own, self._shared, self._private
        base, proposal = shared.digest(), own.proposal
        update = (own.weight, own.pace, proposal.movement) if proposal else (0.0, 0.0, Movement())
        mine = shared.round, base, shared.reloaded, private.run, self._nonfinite_tensor, *update
        kind = tuple[int, bytes, bool, bytes, str, float, float, Movement]
        by_field = zip(*island.ranks.all_gather(mine, kind), strict=True)
        rounds, bases, reloaded, runs, nonfinite, weights, paces, movements = by_field
        self._nonfinite_tensor, sends = max(nonfinite), all(weights) and not any(nonfinite)
        if self._nonfinite_tensor:
            own.withdraw()
        own.movement = Movement.of_ranks(movements) if sends else Movement()
        steps = round(island.balance.steps * len(shared.fragments))
        claim = own.movement.claim(private.usual[shared.fragment_index], steps)
        if not island.options.reject_outliers:
            claim = claim._replace(tolerance=math.inf)
        partners = [] if private.active else list(map(tag, shared.ledger))
        hello = Hello(
            weight=sum(weights) / len(weights) if sends else 0,
            stage=self._stage,
            overlapping=overlapping,
            nonfinite_tensor=self._nonfinite_tensor,
            missed=private.missed,
            constants_digest=shared.frozen_digest(),
            state_of_ranks=(min(rounds), digest(*bases)[:8]) if len(rounds) > 1 else None,
            run=max(runs) or private.proposed_run,
            joined=any(runs),
            reloaded=any(reloaded),
            claim=claim.pack(),
            pace=(sends and max(paces)) or 0,  # An integer takes one byte, and a float nine.
            outlook=island.balance.plan.outlook,
            introduction=private.introduction,
            partners=partners if private.restored else None,
        )
        trained = Seniority.ACTIVE if private.active else Seniority.RESTORED
        seniority = trained if shared.ledger else Seniority.FRESH
        return Member(island.name, shared.round, base, seniority, hello, terms)

    def _recover(self) -> None:
        """Reset a model that had non-finite values. Call this only between inner steps."""
        if self._nonfinite_tensor and not self._has_recovered:
            self._has_recovered = True
            self._island.model.recover()

    def _sit_out_as_outlier(self) -> None:
        """Reset the model. A movement that the learning rate explains is usual from now on."""
        island, own, shared = self._island, self.own, self._island.shared
        rates = own.local.preparation.rates if own.local else {}
        params = shared.fragment.params
        squares = sum(param.size * rates.get(param.name, 0.0) ** 2 for param in params)
        # A step of Adam moves a weight by about the rate, at most.
        reach = 2 * own.member.claim.steps * math.sqrt(sum(island.ranks.all_gather(squares, float)))
        if own.movement.norm <= reach and not own.movement.is_drastic:
            usual = island.private.usual
            usual[shared.fragment_index] = own.movement.remembered(usual[shared.fragment_index])
        own.withdraw()
        island.model.recover()
        island.model.inner.reset()

    def _require_sound_island(self) -> None:
        island, sat_out = self._island, self._island.private.sat_out
        if max(sat_out) >= _MOST_SAT_OUT:
            sat_out[:] = [0] * len(sat_out)
            raise DiLoCoError(
                f"{island.name!r} has sat out {_MOST_SAT_OUT} rounds in a row, so its data does "
                f"not count: {_why_it_sits_out(self.own.member, self.own.quorum)}. Check its "
                "learning rate, its data and its hardware"
            )

    def start_in_background(self) -> None:
        """Make the first attempt on another thread, while training goes on."""
        if self.background is None:
            attempt = partial(self._attempt, self._island.terms(), overlapping=True)
            self.background = self._island.start_aside(attempt, "diloco-sparse-round")

    def pause(self) -> None:
        """Stop waiting for islands in the background. `attempts` takes the round up again.

        An attempt that has met the others is left to end and is kept, because they may commit it.
        """
        if (future := self.background) is not None:
            self.deadline.interrupted = True
            ended = wait([future], _PAUSE_SECONDS).done
            if ended and (future.exception() or isinstance(future.result(), WaitTimeoutError)):
                self.background = None
        self.deadline.interrupted = False

    def report(self, error: Exception | None) -> RoundReport:
        """The report of the attempt that `attempts` has just yielded."""
        island, quorum, residuals = self._island, self.own.quorum, self._private.residuals
        number, islands = island.shared.round + (error is not None), len(quorum.members)
        index = (number - 1) % len(island.shared.fragments)
        fragment = island.shared.fragments[index]
        contributors = () if error else tuple(quorum.participants.weights)
        # In a relayed round, this is the island's own update before it took in the others'.
        proposal = self.own.proposal if island.name in contributors else None
        moved = proposal.movement if proposal else Movement()
        values = fragment.compressor.count(proposal.sent.blocks) if proposal else 0
        held_back = residuals[index].norm
        dense = sum(p.size * p.parameter.itemsize for p in fragment.params)
        before, island.reported = island.reported, replace(self._transport.traffic)
        healed, island.healed = island.healed, None
        since, self._blocked_since = self._blocked_since, time.perf_counter()
        return RoundReport(
            round=number,
            fragment=index,
            committed=error is None,
            islands=islands,
            contributors=contributors,
            introductions={m.name: text for m in quorum.members if (text := m.hello.introduction)},
            density=values / max(fragment.size, 1),
            payload_bytes=len(proposal.body) if proposal else 0,
            bytes_sent=island.reported.sent - before.sent,
            bytes_received=island.reported.received - before.received,
            dense_bytes=4 * dense * (islands - 1) // islands if islands else 0,
            residual_norm=math.hypot(*(residual.norm for residual in residuals)),
            error_to_movement=held_back / moved.norm if moved.norm else 0.0,
            error_to_weights=held_back / moved.weights_norm if moved.weights_norm else 0.0,
            seconds=island.clock.reset(),
            blocked_seconds=self._blocked_since - since,
            healed=healed,
            error=str(error) if error else _why_it_sits_out(self.own.member, quorum),
        )


def local_weights(island: Island, weight: float, *, snapshot: bool) -> LocalWeights | None:
    """What an update is made from, with what `rule.py` needs to know. All ranks call this."""
    fragment, private, inner = island.shared.fragment, island.private, island.model.inner
    # The mean product of two islands' signs in the last round, over all ranks' samples.
    pairs = island.ranks.all_gather(fragment.statistics.pairs, tuple[float, float])
    products, magnitudes = map(math.fsum, zip(*pairs, strict=True))
    agreement = products / magnitudes if magnitudes > 0 else 0.0
    moments = inner.second_moments()
    if not weight:
        return None
    preparation, most, weights = Preparation(), None, fragment.layout.live()
    if island.stretches:
        if (budget := fragment.budget) is not None:  # Leave room even if the round is relayed.
            room = budget.per_peer(island.name, 3 * private.participants.members)
            most = (room - budget.least) // _BYTES_PER_CHANGE
        decays = {p.name: private.progress.decays.get(p.name, 0.0) for p in fragment.params}
        share, muon = island.balance.share, private.loop.muon
        training = Training(island.name, weight, share, decays, moments, muon)
        preparation = fragment.statistics.prepare(training, weights, agreement, most)
    known = inner.rates()
    rates = {p.name: known[p.parameter] for p in fragment.params if p.parameter in known}
    if snapshot or not fragment.layout.reaches(weights):
        weights = fragment.copy_of(weights)
    if inner.rewrites_weights:
        fragment.storage.wait()
    preparation = replace(preparation, rates=rates)
    return LocalWeights(weights, fragment.changed_buffers(), snapshot, preparation)


class Advice:
    """Warns, once each, of choices that give a right result but waste the run."""

    def __init__(self, island: Island) -> None:
        self._island, self._twins, self._given = island, set[str](), set[str]()
        self._noisy_rounds = [0] * len(island.shared.fragments)

    def consider(self, quorum: Quorum, report: RoundReport) -> None:
        name, claims = self._island.name, {m.name: m.claim for m in quorum.contributors}
        if (own := claims.pop(name, None)) is None:
            return
        parallel = (n for n in claims if own.direction and claims[n].direction == own.direction)
        twins = {n for n in parallel if math.isclose(claims[n].norm, own.norm, rel_tol=1e-3)}
        if again := twins & self._twins:
            self._warn(
                f"and {min(again)!r} make the same updates, so they seem to train on identical "
                "batches. Give each island its own shard of the data, or its own seed for shuffling"
            )
        self._twins, rule = twins, self._island.shared.fragment.compressor
        coarseness = rule.coarseness(self._island.private.compressor_state)
        is_noisy = coarseness >= 2 and report.error_to_weights > _ERROR_TO_WEIGHTS
        self._noisy_rounds[report.fragment] = is_noisy * (self._noisy_rounds[report.fragment] + 1)
        if self._noisy_rounds[report.fragment] == _NOISY_ROUNDS:
            self._warn(
                f"rounds its updates {coarseness:.0f} times more coarsely than the default, and "
                f"the error is {report.error_to_weights:.0%} of the weights' size. Expect a higher "
                "loss, or raise max_bytes and lower step_scale"
            )

    def _warn(self, message: str) -> None:
        if (kind := message.partition(" ")[0]) not in self._given:
            self._given.add(kind)
            logger.warning("%r %s", self._island.name, message)


def _why_it_sits_out(member: Member, quorum: Quorum) -> str | None:
    if tensor := member.hello.nonfinite_tensor:
        return f"it has non-finite values in {tensor!r}"
    if ratio := quorum.outliers.get(member.name):
        return f"its update is an outlier, {ratio:.3g} times the size of its peers'"
    return None
