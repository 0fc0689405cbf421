"""What islands and rollout workers share as child processes."""

import multiprocessing
import os
import signal
import threading


def exit_with_parent() -> None:
    """From now on this process ends when its parent does, however that ends."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def cause_of_death(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"
