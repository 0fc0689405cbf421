"""The handshake that opens a round: who is here, whose state is canonical, and who must leave."""

from msgspec.structs import replace

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.exchange.communicator import Communicator
from diloco_sparse.exchange.coordinator import Coordinator
from diloco_sparse.optimizer.fragment import movement
from diloco_sparse.optimizer.protocol import admission, shared_config
from diloco_sparse.optimizer.protocol.admission import Conflict
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.optimizer.protocol.quorum import Hello, Member, Quorum, Stage, canonical
from diloco_sparse.optimizer.protocol.shared_config import SharedConfig
from diloco_sparse.optimizer.protocol.transport import Bid
from diloco_sparse.wire import envelope
from diloco_sparse.wire.byte_arrays import Bytes, digest
from diloco_sparse.wire.headers import pack, unpack

HELLO_VERSION = 2
_HELLO, _CONFIG = "greeting", "terms"
"""The purposes of the two messages, as the wire format spells them."""
_MAX_HELLO, _MAX_CONFIG = 2**13, 2**24


def handshake(island: Island, coordinator: Coordinator, peers: Communicator, bid: Bid) -> Quorum:
    """Exchange hellos. Every island sees the same ones, so all of them decide alike.

    Islands that cannot train together all raise `Conflict`, which says who has to leave.
    """
    _, hello, config = bid
    weight = 0.0 if coordinator.spare else hello.weight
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
    coordinator.note_members([member.name for member in members])
    quorum.log_who_sits_out()
    return quorum


def _gather_hellos(island: Island, peers: Communicator, hello: Hello) -> list[Member]:
    """Every island's hello, in the order of their names."""
    message_id = island.message_id(_HELLO, part=island.seniority.value)
    message = envelope.wrap(hello.pack(), message_id, island.key, HELLO_VERSION)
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
    return Member(rank, message_id, Hello.unpack(body, message_id.sender))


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
