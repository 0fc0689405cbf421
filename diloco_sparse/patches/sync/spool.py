"""The temporary folder in which a publisher's versions wait to be uploaded."""

import fcntl
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from diloco_sparse.patches.sync.disk import writing_temporary_files

_PREFIX = "diloco-sparse-spool-"


class Spool:
    """A folder that is locked while its publisher lives. The next one removes a dead one's."""

    def __init__(self) -> None:
        with writing_temporary_files():
            _remove_abandoned(Path(tempfile.gettempdir()))
            self._folder = tempfile.TemporaryDirectory(prefix=_PREFIX)
            descriptor = os.open(self._folder.name, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):  # Without locks, nobody can take this one either.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        self._names = itertools.count()

    @contextmanager
    def writing(self) -> Iterator[tuple[Path, Callable[[memoryview], None]]]:
        """Yield a new file's path and a function that appends to it. It is whole or absent.

        If the disk fails, later data is discarded and the error is raised only at the end of the
        block. That lets the block finish updating the publisher's copy.
        """
        path = Path(self._folder.name, str(next(self._names)))
        failure: OSError | None = None

        def append(data: memoryview) -> None:
            nonlocal failure
            if failure is None:
                try:
                    with path.open("ab") as file:
                        file.write(data)
                except OSError as error:
                    failure = error

        with writing_temporary_files():
            try:
                yield path, append
                if failure is not None:
                    raise failure
            except BaseException:
                path.unlink(missing_ok=True)
                raise


def _remove_abandoned(temporary: Path) -> None:
    for folder in temporary.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                # An empty one may be so new that it has not been locked yet.
                if any(folder.iterdir()):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)
