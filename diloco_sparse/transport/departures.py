"""Lets the others go on at once when an island leaves.

torchft's lighthouse cannot be told that a member has left. It forms a quorum as soon as every
member of the last one asks. Otherwise it waits until the missing member's heartbeat has expired.

So two *stand-ins* request a quorum: one under the id of the island that left, and a *notice*, whose
id says that it left. Every island sees both among the quorum's ids, and removes them. A request
counts as a heartbeat, so the remaining islands must repeat both after each quorum. That ends when
two quorums are further apart than the heartbeat timeout, because the lighthouse then drops both.
"""

import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial

from torchft.coordination import LighthouseClient

from diloco_sparse.store import at_once
from diloco_sparse.wire.primitives import digest

_NOTICE = "diloco_sparse/left/v1/"
_MAX_STAND_INS = 16
"""Past this number, the islands wait out one heartbeat timeout, which clears all stand-ins."""
_CONNECT_TIMEOUT = timedelta(seconds=2)
_REQUEST_TIMEOUT = timedelta(seconds=0.1)
"""It can be short: the answer is not needed, and the lighthouse keeps an expired request."""


class Roster:
    """The ids in one quorum, sorted into islands that are present and stand-ins.

    A notice's id lists the island that left, and then the islands that remained.
    """

    def __init__(self, ids: Sequence[str]) -> None:
        self.notices = [each for each in ids if each.startswith(_NOTICE)]
        named = [notice.removeprefix(_NOTICE).split("/") for notice in self.notices]
        leavers = {names[0] for names in named}
        self._expected = {name for names in named for name in names[1:]}
        self.departed = [each for each in ids if _short(each) in leavers]
        self.present = [each for each in ids if each not in self.notices + self.departed]

    @property
    def valid(self) -> bool:
        """Whether the quorum may be used.

        The lighthouse counts stand-ins toward its majority, which guards against a split brain.
        So a quorum that has any is used only if it has all the islands that remained.
        """
        if not self.notices:
            return True
        present, departed = set(map(_short, self.present)), set(map(_short, self.departed))
        return bool(self._expected & present) and self._expected <= present | departed

    def notice(self, leaver: str) -> str:
        """The id that announces an island's departure. Every island derives the same one."""
        others = [each for each in self.present if each != leaver]
        return _NOTICE + "/".join(map(_short, [leaver, *others]))

    def next_notices(self) -> list[str]:
        """The notices for the next quorum, with one more if an island has joined since the last."""
        if set(map(_short, self.present)) <= self._expected:
            return self.notices
        return [*self.notices, self.notice(self.departed[0])]


class StandIns:
    """Makes requests to the lighthouse for islands that have left.

    A request that is lost does no harm beyond the wait that it would have saved.
    """

    def __init__(self, lighthouse: str | None) -> None:
        """Without the lighthouse's address, no request is made."""
        self._lighthouse = lighthouse
        self._connect = cache(partial(LighthouseClient, lighthouse, _CONNECT_TIMEOUT))

    def announce(self, roster: Roster, ranks: Collection[int]) -> None:
        """Tell the lighthouse that these members of this quorum will not be in the next."""
        if self._lighthouse and 0 < len(ranks) < len(roster.present):
            leavers = [roster.present[rank] for rank in ranks]
            notices = [roster.notice(leaver) for leaver in leavers]
            # The notices go first. Without them, the others would take the leavers for present.
            self._enter(notices)
            self._enter(leavers, outlived_by=notices)

    def renew(self, roster: Roster) -> None:
        """Repeat the requests of this quorum's stand-ins for the next one, in the background."""
        is_few = len(roster.departed + roster.notices) <= _MAX_STAND_INS
        if self._lighthouse and roster.departed and is_few:
            notices = roster.next_notices()
            arguments = notices + roster.departed, notices
            threading.Thread(target=self._enter, args=arguments, name="diloco-sparse-left").start()

    def _enter(self, ids: Collection[str], outlived_by: Collection[str] = ()) -> None:
        """Ask for a quorum under each id, and then make `outlived_by` the last ids to expire."""
        with suppress(TimeoutError, RuntimeError):
            client = self._connect()
            list(at_once(partial(_request, client), ids, len(ids)))
            for notice in outlived_by:
                client.heartbeat(notice, _CONNECT_TIMEOUT)


def _request(client: LighthouseClient, replica_id: str) -> None:
    with suppress(TimeoutError, RuntimeError):
        # A member at the highest step hosts the rendezvous, which a stand-in must not.
        client.quorum(replica_id, _REQUEST_TIMEOUT, step=-1)


def _short(replica_id: str) -> str:
    return digest(replica_id.encode())[:6].hex()
