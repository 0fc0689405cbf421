"""The errors that end a command. Each message is one line, which is shown as it is."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from diloco_sparse import DiLoCoError, StoreError


class InputError(ValueError):
    """A setting, a file or a folder is not usable. Nothing has been trained."""


class IslandError(Exception):
    """An island crashed or gave up."""


class RolloutError(DiLoCoError):
    """Samples could not be generated or scored. The island's state is still consistent."""


class DiskFullError(StoreError):
    """A write failed for want of room or of quota."""


class StoppedError(Exception):
    """A signal stopped the run, after the islands had saved their state."""


def one_line(error: BaseException) -> str:
    """Another library's message, without its line breaks."""
    return " ".join(str(error).split()) or type(error).__name__


def with_type(error: BaseException) -> str:
    """An unexpected error's type and message, as the message alone may mean little."""
    return f"{type(error).__name__}: {one_line(error)}" if str(error) else type(error).__name__


def describe(error: BaseException) -> str:
    """Any error as one line for the user."""
    if isinstance(error, DiLoCoError | InputError):
        return one_line(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return with_type(error)


def system_error(error: BaseException | None) -> OSError | None:
    """The operating system's error, which libraries such as torch bury under their own."""
    while error is not None and not (isinstance(error, OSError) and error.strerror):
        error = error.__cause__ or error.__context__
    return error


def system_cause(error: BaseException) -> str:
    return str(cause.strerror) if (cause := system_error(error)) else one_line(error)


def store_error(what: str, error: BaseException) -> StoreError:
    cause = system_error(error)
    full = cause is not None and cause.errno in (errno.ENOSPC, errno.EDQUOT)
    return (DiskFullError if full else StoreError)(f"{what}: {system_cause(error)}")


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn a failure in the block into a `StoreError` that names the path."""
    try:
        yield
    except DiLoCoError:
        raise
    except Exception as error:
        raise store_error(f"cannot write {path}", error) from error
