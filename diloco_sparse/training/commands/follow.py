"""`follow`: keeps a folder current until it is stopped."""

import time
from collections.abc import Callable

from diloco_sparse import Follower, FormatError, Publication, StoreError


def keep_following(follower: Follower, every: float, say: Callable[[str], None]) -> None:
    """Says each new version and each new trouble once. Trouble in the store may pass."""
    said = None
    while True:
        try:
            news = describe(follower.update())
        except (FormatError, StoreError) as error:
            news = f"{error}; still trying"
        if news != said:
            say(said := news)
        time.sleep(every)


def describe(publication: Publication | None) -> str:
    if publication is None:
        return "nothing is published yet"
    return f"publication {publication.number}: step {publication.step}, {publication.digest}"
