"""Decides who has to leave when islands cannot train together.

The islands fall into camps, such as one for each value of a setting. The camp with the most
seniority stays and the others are refused. If no camp is ahead, as at the start of a run, all are
refused. Every island decides from the same greetings, so they all agree.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from enum import IntEnum
from typing import Protocol

from diloco_sparse.errors import MismatchError


class Seniority(IntEnum):
    """An island's claim to the run. It travels outside the seal, where any island can read it."""

    FRESH = 0
    """Its shared state has taken no update."""
    RESTORED = 1
    """It has loaded a trained state, and has not taken a round since."""
    ACTIVE = 2
    """It has taken a round since it was started."""


class Applicant(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def seniority(self) -> int: ...
    @property
    def round(self) -> int: ...


class Conflict(MismatchError):
    """A difference between islands, which all of them find at the same point of the handshake."""

    def __init__(self, cause: str, refused: Iterable[Applicant]) -> None:
        super().__init__(cause)
        self.refused = {applicant.rank: applicant.name for applicant in refused}
        """The name of each island that has to leave, by its rank in the group."""


def losers(applicants: Collection[Applicant], camp_of: Mapping[int, Hashable]) -> list[Applicant]:
    """The islands outside the winning camp. `camp_of` gives each island's camp by its rank."""
    camps: dict[Hashable, list[Applicant]] = {}
    for applicant in applicants:
        camps.setdefault(camp_of[applicant.rank], []).append(applicant)
    winner, *others = sorted(camps.values(), key=_strength, reverse=True)
    if others and _strength(winner) == _strength(others[0]):
        return list(applicants)
    return [applicant for camp in others for applicant in camp]


def juniors(applicants: Collection[Applicant]) -> list[Applicant]:
    """The islands with less seniority than another; or all of them, if they are equal."""
    most = max(applicant.seniority for applicant in applicants)
    return [each for each in applicants if each.seniority < most] or list(applicants)


def _strength(camp: Collection[Applicant]) -> tuple[int, int, int]:
    """Of two camps that are both running, the one with more rounds wins, whatever its size."""
    active = [each.round for each in camp if each.seniority == Seniority.ACTIVE]
    restored = [each for each in camp if each.seniority == Seniority.RESTORED]
    return max(active, default=0), len(active), len(restored)
