"""The ways in which a command ends early. Each message is one line, fit to show as it is."""

from diloco_sparse import DiLoCoError


class InputError(ValueError):
    """A setting, a file or a folder is not usable. Nothing has been trained."""


class IslandError(Exception):
    """An island crashed or gave up."""


class RolloutError(DiLoCoError):
    """Samples could not be had, or scored. The island's state is whole."""


class StoppedError(Exception):
    """A signal stopped the run, after the islands had saved their state."""


def one_line(error: BaseException) -> str:
    """Another library's message, without its line breaks."""
    return " ".join(str(error).split()) or type(error).__name__


def named(error: BaseException) -> str:
    """For an error that was not foreseen, whose message may mean little without its kind."""
    return f"{type(error).__name__}: {one_line(error)}" if str(error) else type(error).__name__
