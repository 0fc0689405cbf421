"""Keeps an island's state from being saved while it is half changed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Guard:
    """Brackets every change of the shared and the private state."""

    def __init__(self) -> None:
        self.consistent = True
        """False during a change, and for good if an error cut one short."""

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Within this block, Ctrl-C is held back."""
        caught: list[int] = []
        on_main = threading.current_thread() is threading.main_thread()
        handler = signal.getsignal(signal.SIGINT) if on_main else None
        if callable(handler):
            signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
        self.consistent = False
        try:
            yield
            self.consistent = True
        finally:
            if callable(handler):
                signal.signal(signal.SIGINT, handler)
                if caught:
                    handler(signal.SIGINT, None)
