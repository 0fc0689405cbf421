"""Keeps the readers of some weights and their one writer apart."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """Many threads may hold the weights still, or one may change them. A change goes first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holders: list[int] = []
        self._closer: int | None = None

    @contextmanager
    def hold(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._closer in (None, me) or me in self._holders)
            self._holders.append(me)
        try:
            yield
        finally:
            with self._changed:
                self._holders.remove(me)
                self._changed.notify_all()

    def require_free(self) -> None:
        if threading.get_ident() in self._holders:
            raise RuntimeError("the weights cannot be updated inside `with follower.hold()`")

    @contextmanager
    def closed(self) -> Iterator[None]:
        with self._changed:
            self._closer = threading.get_ident()
            try:
                self._changed.wait_for(lambda: not self._holders)
                yield
            finally:
                self._closer = None
                self._changed.notify_all()
