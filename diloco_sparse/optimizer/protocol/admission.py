"""Finds islands that cannot train together, and decides who has to leave.

The islands fall into camps, such as one for each value of a setting. The camp with the most
seniority stays and the others are refused. If no camp is ahead, as at the start of a run, all are
refused. Every island decides from the same hellos, so they all agree.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import product

from diloco_sparse.errors import MismatchError
from diloco_sparse.optimizer.fragment.fragment import Fragment
from diloco_sparse.optimizer.fragment.plan import Participants
from diloco_sparse.optimizer.protocol.quorum import Member, Quorum, Seniority, names


class Conflict(MismatchError):
    """A difference between islands, which all of them find at the same point of the handshake."""

    def __init__(self, cause: str, refused: Iterable[Member]) -> None:
        super().__init__(cause)
        self.refused = {member.rank: member.name for member in refused}
        """The name of each island that has to leave, by its rank in the communicator."""


def require_unique_names(members: list[Member]) -> None:
    name, count = Counter(member.name for member in members).most_common(1)[0]
    if count > 1:
        namesakes = [member for member in members if member.name == name]
        has_trained = any(member.seniority for member in members)
        cause = f"{count} islands have the name {name!r}; give each its own with name="
        raise Conflict(cause, _juniors(namesakes) if has_trained else members)


def require_one_run(members: list[Member]) -> None:
    """Refuse islands that have trained in another run. A fresh island can join any."""
    trained = [member for member in members if member.seniority]
    runs: dict[bytes, list[Member]] = {}
    for member in trained:
        runs.setdefault(member.hello.run, []).append(member)
    if len(runs) > 1:
        camps = " and ".join(
            f"{names(camp)} in run {run.hex()} up to round {max(m.round for m in camp)}"
            for run, camp in runs.items()
        )
        raise Conflict(
            f"the islands have trained in different runs: {camps}. Give each run a lighthouse of "
            "its own, or start the islands of the unwanted run again with no state",
            losers(trained, {member.rank: member.hello.run for member in trained}),
        )


def require_sound_training(members: list[Member]) -> None:
    """Refuse equal batches, weights that only some loaded, or frozen ones that only some changed.

    As a fork, the second could replace the others' weights. The third would differ to the end.
    """
    trained = [member for member in members if member.seniority]
    newest = max((member.state_id[0] for member in trained), default=0)
    current = [member for member in trained if member.state_id[0] == newest]
    loaders = [member for member in current if member.hello.reloaded]
    if loaders and len({member.state_id for member in current}) > 1:
        raise Conflict(
            f"{names(loaders)} loaded weights after round {newest} that the other islands do not "
            "have; load the same weights on every island",
            loaders,
        )
    frozen = {member.rank: member.hello.constants_digest for member in current}
    if len(set(frozen.values())) > 1:
        raise Conflict(
            f"the frozen parameters of {names(current)} have come to differ. Leave them as they "
            "are, or change them alike on every island, or register them as buffers",
            losers(current, frozen),
        )


def require_same(members: list[Member], fields: Mapping[str, Mapping[str, str]]) -> None:
    """Refuse islands whose fields differ, and name the first difference.

    `fields` may leave members out. Those have to leave only if all the others do.
    """
    compared = [member for member in members if member.name in fields]
    camps = {member.rank: frozenset(fields[member.name].items()) for member in compared}
    if len(set(camps.values())) <= 1:
        return
    refused = losers(compared, camps)
    first = compared[0].name
    other = next(member.name for member in compared if fields[member.name] != fields[first])
    ours, theirs = fields[first], fields[other]
    field = first_difference(ours, theirs)
    raise Conflict(
        f"the islands differ in the {field}: {ours.get(field, 'absent')} on {first!r}, "
        f"{theirs.get(field, 'absent')} on {other!r}",
        members if len(refused) == len(compared) else refused,
    )


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    differing = [field for field in {**ours, **theirs} if ours.get(field) != theirs.get(field)]
    return min(differing, key=lambda field: field.endswith("(digest)"))  # Digests say the least.


def require_budget(quorum: Quorum, fragments: Sequence[Fragment]) -> None:
    """Refuse newcomers for whom `max_bytes` has no room, now or once they contribute."""
    now, count = dict(quorum.participants.weights), len(quorum.members)
    joining = {member.name: max(now.values(), default=1.0) for member in quorum.behind}
    try:
        for fragment, weights in product(fragments, (now, now | joining)):
            if fragment.budget is not None:
                relayed = fragment.plan(Participants(weights, count), slots={}).relayed
                fragment.budget.require(weights, count - 1, relayed)
    except MismatchError as error:
        raise Conflict(str(error), _juniors(quorum.members)) from None


def losers(members: Collection[Member], camp_of: Mapping[int, Hashable]) -> list[Member]:
    """The islands outside the winning camp. `camp_of` gives each island's camp by its rank."""
    camps: dict[Hashable, list[Member]] = {}
    for member in members:
        camps.setdefault(camp_of[member.rank], []).append(member)
    winner, *others = sorted(camps.values(), key=_strength, reverse=True)
    if others and _strength(winner) == _strength(others[0]):
        return list(members)
    return [member for camp in others for member in camp]


def _juniors(members: Collection[Member]) -> list[Member]:
    """The islands with less seniority than another; or all of them, if they are equal."""
    most = max(member.seniority for member in members)
    return [member for member in members if member.seniority < most] or list(members)


def _strength(camp: Collection[Member]) -> tuple[int, int, int]:
    """A key that orders camps. Of two that are running, the one with more rounds wins."""
    active = [member.round for member in camp if member.seniority == Seniority.ACTIVE]
    restored = [member for member in camp if member.seniority == Seniority.RESTORED]
    return max(active, default=0), len(active), len(restored)
