"""A readers-writer lock for the weights that a follower keeps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class ReadWriteLock:
    """Admits many readers or one writer. A waiting writer goes first, and reads may nest."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: list[int] = []
        self._writer: int | None = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._writer in (None, me) or me in self._readers)
            self._readers.append(me)
        try:
            yield
        finally:
            with self._changed:
                self._readers.remove(me)
                self._changed.notify_all()

    def require_not_reading(self) -> None:
        if threading.get_ident() in self._readers:
            raise RuntimeError("the weights cannot be updated inside `with follower.hold()`")

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._changed:
            self._writer = threading.get_ident()
            try:
                self._changed.wait_for(lambda: not self._readers)
                yield
            finally:
                self._writer = None
                self._changed.notify_all()
