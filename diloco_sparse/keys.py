"""The islands' shared key: reading and writing it."""

import os
import re
import secrets
import string
from functools import partial
from pathlib import Path

from diloco_sparse.errors import InputError
from diloco_sparse.wire.envelope import KEY_SIZE, derive, key_id

NO_KEY = "none"
_KEY_VARIABLE = "DILOCO_SPARSE_KEY"
_FILE_VARIABLE = "DILOCO_SPARSE_KEY_FILE"
_MAX_FILE_SIZE = 4096

KeySource = bytes | str | os.PathLike[str] | None


class FollowersKey(bytes):
    """A key for reading publications. Its text has a mark, so that a writer can refuse it."""

    MARK = "followers:"

    def hex(self, *_: object, **__: object) -> str:
        return self.MARK + super().hex()


def load_key(source: KeySource) -> bytes | None:
    """Read a key from its bytes or from a file. For None, read it from the environment, if set.

    The word `none`, in place of a key or of a file, means no key. No error quotes its input, which
    may be the key.
    """
    if isinstance(source, bytes):
        if len(source) != KEY_SIZE:
            raise InputError(f"a key has {KEY_SIZE} bytes, not {len(source)}")
        return source
    # An empty variable is a secret that failed to arrive, so it is an error and not "no key".
    if source is None and (text := os.environ.get(_KEY_VARIABLE)) is not None:
        return None if text == NO_KEY else _parse(text, f"${_KEY_VARIABLE}")
    path = os.environ.get(_FILE_VARIABLE, NO_KEY) if source is None else source
    return None if os.fspath(path) == NO_KEY else _read(path)


def require_key(source: KeySource, store: str | None = None) -> bytes | None:
    """Read the islands' key, to write with. `store` is a folder, or a URL without credentials.

    Anything but a place on this machine needs a key, or the word `none` as the user's own choice.
    """
    if isinstance(key := load_key(source), FollowersKey):
        raise InputError("this is a followers' key, which only reads; give the islands' key")
    chosen = source is not None or _KEY_VARIABLE in os.environ or _FILE_VARIABLE in os.environ
    if not chosen and re.match(r"(?!file:)[\w+]+://", store or ""):
        raise InputError(
            f"there is no key, so whoever can read {store} could read the weights, and whoever "
            "can write there could forge them. Make a key with `diloco-sparse keygen FILE`, and "
            f"give FILE as the key or in ${_FILE_VARIABLE}. To write without one, give the word "
            f"`{NO_KEY}` instead, as in {_KEY_VARIABLE}={NO_KEY}"
        )
    return key


def followers_key(key: bytes) -> bytes:
    """The key that is derived from the islands' key to seal what they publish."""
    return FollowersKey(derive(key, b"followers"))


def _read(path: str | os.PathLike[str]) -> bytes:
    name = os.fspath(path)
    hex_digits = sum(character in string.hexdigits for character in Path(name).name)
    if hex_digits >= 1.5 * KEY_SIZE:  # The key itself may have been given in place of a path.
        name = "whose name looks like a key; give a path, or set $" + _KEY_VARIABLE
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(_MAX_FILE_SIZE)
    except OSError as error:
        raise InputError(f"cannot read the key file {name} ({error.strerror})") from None
    return _parse(raw.decode("utf-8-sig", errors="replace"), f"the key file {name}")


def _parse(text: str, where: str) -> bytes:
    try:
        key = bytes.fromhex(text.strip().removeprefix(FollowersKey.MARK))
    except ValueError:
        key = b""
    if len(key) != KEY_SIZE:
        raise InputError(f"{where} does not hold a key: {2 * KEY_SIZE} hexadecimal digits in UTF-8")
    return FollowersKey(key) if FollowersKey.MARK in text else key


def write_key(path: Path, key: bytes | None = None) -> str:
    """Write a key, by default a new one, that only its owner can read. Returns its fingerprint."""
    key = key or secrets.token_bytes(KEY_SIZE)
    try:
        with open(path, "x", opener=partial(os.open, mode=0o600)) as file:
            file.write(key.hex() + "\n")
    except FileExistsError:
        raise InputError(f"{path} exists, and a key is never overwritten") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return fingerprint(key)


def fingerprint(key: bytes | None) -> str:
    """A short digest of a key, which is safe to show and to compare between sites."""
    return "none" if key is None else key_id(key).hex()
