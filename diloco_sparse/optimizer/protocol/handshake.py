"""The handshake that opens a round: who is here, whose state is canonical, and who must leave."""

import logging

from msgspec.structs import replace

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.exchange.communicator import Communicator
from diloco_sparse.optimizer.fragment import movement
from diloco_sparse.optimizer.protocol import admission, shared_config
from diloco_sparse.optimizer.protocol.admission import Conflict
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.optimizer.protocol.quorum import (
    MIN_WEIGHT,
    Hello,
    Member,
    Quorum,
    Seniority,
    Stage,
    canonical,
)
from diloco_sparse.optimizer.protocol.shared_config import SharedConfig
from diloco_sparse.wire import envelope
from diloco_sparse.wire.byte_arrays import Bytes, digest
from diloco_sparse.wire.headers import pack, unpack

logger = logging.getLogger("diloco_sparse")

HELLO_VERSION = 2
_HELLO, _CONFIG = "greeting", "terms"
"""The purposes of the two messages, as the wire format spells them."""
_MAX_HELLO, _MAX_CONFIG = 2**13, 2**24


def handshake(island: Island, peers: Communicator, hello: Hello, config: SharedConfig) -> Quorum:
    """Exchange hellos. Every island sees the same ones, so all of them decide alike.

    Islands that cannot train together all raise `Conflict`, which says who has to leave.
    """
    weight = 0.0 if island.transport.spare else hello.weight
    hello = replace(hello, weight=weight, config_digest=digest(pack(config))[:8])
    members = _gather_hellos(island, peers, hello)
    admission.require_unique_names(members)
    admission.require_one_run(members)
    admission.require_same_start(members)
    outer_settings = None
    if any(member.hello.config_digest != hello.config_digest for member in members):
        configs = _gather_configs(island, peers, members, config)
        outer_settings = shared_config.agree(members, configs)

    up_to_date = canonical(members)
    outliers = movement.outliers({member.name: member.claim for member in up_to_date})
    quorum = Quorum(members, up_to_date, outer_settings, outliers)
    admission.require_budget(quorum, island.shared.fragments)
    island.private.run = _run_of(members)
    island.transport.note_members([member.name for member in members])
    _log_who_sits_out(quorum)
    return quorum


def outlier_cause(ratio: float) -> str:
    return f"its update is an outlier, {ratio:.3g} times the size of its peers'"


def _seniority(island: Island) -> Seniority:
    if not island.shared.ledger:
        return Seniority.FRESH
    return Seniority.ACTIVE if island.private.active else Seniority.RESTORED


def _gather_hellos(island: Island, peers: Communicator, hello: Hello) -> list[Member]:
    """Every island's hello, in the order of their names."""
    message_id = island.message_id(_HELLO, part=_seniority(island).value)
    message = envelope.wrap(pack(hello), message_id, island.key, HELLO_VERSION)
    messages = peers.all_gather(message, _MAX_HELLO)
    try:
        members = [_read_hello(rank, each, island.key) for rank, each in enumerate(messages)]
    except MismatchError as error:
        raise Conflict(str(error), _losers_by_header(messages)) from None
    return sorted(members, key=lambda member: member.name)


def _read_hello(rank: int, message: Bytes, key: bytes | None) -> Member:
    message_id, body = envelope.unwrap(message, key, HELLO_VERSION)
    if message_id.purpose != _HELLO:
        raise FormatError(f"a message is out of place: its purpose is {message_id.purpose!r}")
    hello = unpack(body, Hello, "hello")
    if 0 < hello.weight < MIN_WEIGHT:
        raise FormatError(f"{message_id.sender!r} claims a weight of {hello.weight}")
    return Member(rank, message_id, hello)


def _losers_by_header(messages: list[Bytes]) -> list[Member]:
    """Who has to leave when versions or keys differ, so that only the headers can be read."""
    unread = Hello(0.0, Stage.TRAINING, overlapping=False, nonfinite_tensor="")
    members, camps = [], {}
    for rank, (version, key_id, message_id) in enumerate(map(envelope.peek, messages)):
        members.append(Member(rank, message_id, unread))
        camps[rank] = version, key_id
    return admission.losers(members, camps)


def _gather_configs(
    island: Island, peers: Communicator, members: list[Member], config: SharedConfig
) -> dict[str, SharedConfig]:
    message = envelope.wrap(pack(config), island.message_id(_CONFIG), island.key)
    messages, configs = peers.all_gather(message, _MAX_CONFIG), {}
    for member in members:
        expected = replace(member.message_id, purpose=_CONFIG, part=0)
        body = envelope.expect(messages[member.rank], expected, island.key)
        configs[member.name] = unpack(body, SharedConfig, "settings")
    return configs


def _run_of(members: list[Member]) -> bytes:
    """The id of a trained island's run; else one that has been agreed on; else a new one.

    The id is agreed on before the first commit, so that both sides of an early fork have it.
    """
    return max(members, key=lambda member: (member.seniority, member.hello.joined)).hello.run


def _log_who_sits_out(quorum: Quorum) -> None:
    for member in quorum.members:
        if tensor := member.hello.nonfinite_tensor:
            cause = f"it has non-finite values in {tensor!r}"
        elif member.name in quorum.outliers:
            cause = outlier_cause(quorum.outliers[member.name])
        else:
            continue
        logger.warning("%r sits out round %d: %s", member.name, member.round + 1, cause)
