"""Messages of any length between the members of a process group."""

import struct
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed import AllToAllOptions

from diloco_sparse.errors import ExchangeError, FormatError
from diloco_sparse.wire.primitives import Bytes, as_bytes, concatenate, digest

# A preamble holds this message's length, the sender's longest, and a checksum of both.
_PREAMBLE = struct.Struct("<QQ4s")
_INLINE = 170
"""How much of a message travels with its length, so that a handshake needs no second trip."""
_MIN_WINDOW, _FIRST_WINDOW, _MAX_WINDOW = 14, 18, 24  # As exponents of 2.
NOTHING = as_bytes(b"")
_ByPeer = dict[int, Bytes]


@dataclass
class Traffic:
    """The bytes that have crossed the link."""

    sent: int = 0
    received: int = 0


class Communicator:
    """All-to-all messages in lockstep: every member makes every call, even with nothing to send.

    A collective's timeout would end a slow but healthy transfer. So messages cross in slices, and
    each member requests a slice size, its *window*, that takes a fraction of the timeout. Every
    collective carries those requests, which also keeps idle members from running ahead.
    """

    def __init__(self, backend: Any, rank: int, size: int, device: str, timeout: float) -> None:
        self.rank, self.size = rank, size
        self.traffic = Traffic()
        self.wait_for: Callable[[Any], object] = lambda work: work.wait()
        """Waits for one collective. By default, the backend's own timeout ends that."""
        self._backend, self._device = backend, device
        self._peers = [peer for peer in range(size) if peer != rank]
        self._target_seconds = min(timeout / 8, 2.0)
        self._window_bits = _FIRST_WINDOW
        """The base-2 logarithm of the window that this member asks for."""

    def all_gather(self, message: Bytes, limit: int) -> list[Bytes]:
        """Send a message to all, and return everyone's by rank."""
        received = self.all_to_all(dict.fromkeys(self._peers, message), limit) or {}
        return [message if r == self.rank else received.get(r, NOTHING) for r in range(self.size)]

    def all_to_all(self, messages: Mapping[int, Bytes], limit: int) -> dict[int, Bytes] | None:
        """Send each peer its message and return theirs, or None if no member sent anything."""
        if not self._peers:
            return None
        outgoing = {peer: messages.get(peer, NOTHING) for peer in self._peers}
        longest = max(map(len, outgoing.values()))
        own = {peer: _opening(message, longest) for peer, message in outgoing.items()}
        preambles, window = self._collective(own, own)
        incoming = {}
        for peer, preamble in preambles.items():
            length, their_longest, _ = _PREAMBLE.unpack_from(preamble.data)
            # Members that disagree on a size would make Gloo abort the process.
            if preamble[: _PREAMBLE.size].tobytes() != _preamble(length, their_longest):
                raise FormatError(f"the length from rank {peer} fails its checksum")
            if max(length, their_longest) > limit:
                raise FormatError(f"rank {peer} announces a message past the limit, {limit} bytes")
            longest = max(longest, length, their_longest)
            incoming[peer] = np.empty(length, np.uint8)
            incoming[peer][:_INLINE] = preamble[_PREAMBLE.size :][:length]

        done = _INLINE
        while done < longest:
            span, start = slice(done, done + window), time.monotonic()
            own = {peer: message[span] for peer, message in outgoing.items()}
            slices, window = self._collective(own, {p: m[span] for p, m in incoming.items()})
            self._adapt(min(span.stop, longest) - done, time.monotonic() - start)
            for peer, received in slices.items():
                incoming[peer][span] = received
            done = span.stop
        return incoming if longest else None

    def barrier(self) -> None:
        """Wait until the others have read the last message: Gloo drops it if this process ends."""
        with suppress(ExchangeError, FormatError):
            self.all_to_all({}, 0)

    def _adapt(self, size: int, seconds: float) -> None:
        """Request a window that would take about `_target_seconds` at the rate just measured."""
        affordable = int(size * self._target_seconds / max(seconds, 1e-6)).bit_length() - 1
        if seconds > 2 * self._target_seconds:
            self._window_bits = max(min(affordable, self._window_bits), _MIN_WINDOW)
        else:  # Network buffers make a short transfer look fast, so grow at most fourfold.
            grown = min(affordable, size.bit_length() + 1, _MAX_WINDOW)
            self._window_bits = max(grown, self._window_bits)

    def _collective(self, slices: _ByPeer, like: _ByPeer) -> tuple[_ByPeer, int]:
        """Send slices. Return the peers', which are as long as `like`, and the least window."""
        request = bytes([self._window_bits, self._window_bits ^ 0xFF])  # With a check byte.
        source = concatenate(part for peer in self._peers for part in (request, slices[peer]))
        sends = [0 if r == self.rank else 2 + len(slices[r]) for r in range(self.size)]
        receives = [0 if r == self.rank else 2 + len(like[r]) for r in range(self.size)]
        target = torch.from_numpy(np.empty(sum(receives), np.uint8)).to(self._device)
        try:
            sent, options = torch.from_numpy(source).to(self._device), AllToAllOptions()
            self.wait_for(self._backend.alltoall_base(target, sent, receives, sends, options))
        except Exception as error:  # Each backend has errors of its own.
            raise ExchangeError(f"the exchange failed: {error}") from error
        self.traffic.sent += sum(sends)
        self.traffic.received += sum(receives)
        parts = np.split(target.cpu().numpy(), np.cumsum(receives)[:-1])
        if any(parts[peer][0] ^ parts[peer][1] != 0xFF for peer in self._peers):
            raise FormatError("a peer's window fails its checksum")
        bits = min(self._window_bits, *(int(parts[peer][0]) for peer in self._peers))
        return {peer: parts[peer][2:] for peer in self._peers}, 2 ** max(bits, _MIN_WINDOW)


def _opening(message: Bytes, longest: int) -> Bytes:
    padding = bytes(max(_INLINE - len(message), 0))
    return concatenate([_preamble(len(message), longest), message[:_INLINE], padding])


def _preamble(length: int, longest: int) -> bytes:
    return _PREAMBLE.pack(length, longest, digest(_PREAMBLE.pack(length, longest, b"")))
