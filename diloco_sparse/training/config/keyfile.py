"""Makes and reads the file that holds a run's shared key."""

import os
import secrets
from pathlib import Path

from diloco_sparse.training.config.address import is_loopback, split_address
from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.schema import Config
from diloco_sparse.wire.keys import KEY_SIZE, NO_KEY, key_id, load_key, require_key


def write_key(path: Path, key: bytes | None = None) -> str:
    """Write a key, by default a new one, that only its owner can read. Returns its fingerprint."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise InputError(f"{path} exists, and a key is never overwritten") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    key = key or secrets.token_bytes(KEY_SIZE)
    with os.fdopen(descriptor, "w") as file:
        file.write(key.hex() + "\n")
    return fingerprint(key)


def read_key(config: Config) -> bytes | None:
    """The key in `key_file`, or else the one that the environment names."""
    name = config.key_file
    # The message omits the value, which may be a key that was given in place of a path.
    if name not in (None, NO_KEY) and not Path(str(name)).expanduser().is_file():
        raise InputError("key_file: no such file; `diloco-sparse keygen FILE` makes one")
    return read_key_file(name)


def read_key_to_train(config: Config) -> bytes | None:
    """As `read_key`, but weights that leave this machine need a key, or the word `none`."""
    key, site = read_key(config), config.site
    places = [site.bucket, config.publish]
    if site.lighthouse is not None:
        hosts = split_address(site.lighthouse)[0], site.host or "localhost"
        places += [f"tcp://{host} and its network" for host in hosts if not is_loopback(host)]
    try:
        for place in places:
            require_key(config.key_file, place)
    except ValueError as error:
        raise InputError(f"key_file: {error}") from None
    return key


def read_key_file(path: Path | str | None) -> bytes | None:
    try:
        return load_key(path)
    except ValueError as error:
        raise InputError(str(error)) from None


def fingerprint(key: bytes | None) -> str:
    """A short digest of a key, which is safe to show and to compare between sites."""
    return "none" if key is None else key_id(key).hex()
