"""Every error that this package raises on purpose, apart from `ValueError` for a bad argument."""


class DiLoCoError(Exception):
    """The base of the errors below."""


class FormatError(DiLoCoError):
    """Bytes from a peer or a file are damaged, forged, out of place or past a limit."""


class MismatchError(DiLoCoError):
    """Two sides that must agree do not: on a shape, a setting, a format version or the key."""


class ExchangeError(DiLoCoError):
    """Bytes could not be moved between islands."""


class WaitTimeoutError(DiLoCoError):
    """A round did not commit within `max_wait`. The state is whole and can be saved."""


class StoreError(DiLoCoError):
    """A folder or a bucket could not be read or written."""
