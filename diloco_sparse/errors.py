"""The errors that this package raises on purpose, apart from `ValueError` for a bad argument."""


class DiLoCoError(Exception):
    """The base class of this package's errors."""


class FormatError(DiLoCoError):
    """Bytes from a peer or a file are damaged, forged, meant for elsewhere or too large."""


class MismatchError(DiLoCoError):
    """Two sides disagree on a shape, a setting, a format version or the key."""


class ExchangeError(DiLoCoError):
    """Bytes could not be moved between islands."""


class WaitTimeoutError(DiLoCoError):
    """A round did not commit within `max_wait`. The state is consistent and can be saved."""


class StoreError(DiLoCoError):
    """A folder or a bucket could not be read or written."""


class InputError(ValueError):
    """A command was given a setting, a file or a folder that it cannot use."""
