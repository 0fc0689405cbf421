"""The ways in which a command ends early. Each message is one line, fit to show as it is."""


class InputError(ValueError):
    """A setting, a file or a folder is not usable. Nothing has been trained."""


class IslandError(Exception):
    """An island crashed or gave up."""


class StoppedError(Exception):
    """A signal stopped the run, after the islands had saved their state."""


def one_line(error: BaseException) -> str:
    """Another library's message, without its line breaks."""
    return " ".join(str(error).split()) or type(error).__name__
