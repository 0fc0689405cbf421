"""The errors that end a command. Each message is one line, which is shown as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from diloco_sparse import DiLoCoError, StoreError
from diloco_sparse.errors import InputError as InputError

HOW_TO_INSTALL = "in a clone of the repository, run pip install '.[{}]'"  # It is not on PyPI.


class StoppedError(Exception):
    """A signal stopped the run, after the islands had saved their state."""


def one_line(error: BaseException) -> str:
    """Another library's message, without its line breaks."""
    return " ".join(str(error).split()) or type(error).__name__


def describe(error: BaseException) -> str:
    """Any error as one line. An unexpected one has its type, as its message may mean little."""
    if isinstance(error, DiLoCoError | InputError):
        return one_line(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"{type(error).__name__}: {one_line(error)}" if str(error) else type(error).__name__


def system_cause(error: BaseException) -> str:
    """The operating system's reason, which libraries such as torch bury under their own error."""
    earlier: BaseException | None = error
    while earlier is not None:
        if isinstance(earlier, OSError) and earlier.strerror:
            return earlier.strerror
        earlier = earlier.__cause__ or earlier.__context__
    return one_line(error)


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Turn a failure in the block into an `InputError` that begins with the subject."""
    try:
        yield
    except (Exception, SystemExit) as error:
        reason = one_line(error) if isinstance(error, ValueError | OSError) else describe(error)
        raise InputError(f"{subject}: {reason:.600}") from error


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn a failure in the block into a `StoreError` that names the path."""
    try:
        yield
    except DiLoCoError:
        raise
    except Exception as error:
        raise StoreError(f"cannot write {path}: {system_cause(error)}") from error
