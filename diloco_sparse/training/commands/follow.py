"""`follow`: keeps a folder current until it is stopped."""

import time
from collections.abc import Callable

from diloco_sparse import Follower, FormatError, Publication, StoreError


def keep_following(follower: Follower, every: float, say: Callable[[str], None]) -> None:
    """Poll for ever, and report each change of status. Errors of the store are retried."""
    last_status = None
    while True:
        try:
            status = describe_publication(follower.update())
        except (FormatError, StoreError) as error:
            status = f"{error}; still trying"
        if status != last_status:
            say(status)
        last_status = status
        time.sleep(every)


def describe_publication(publication: Publication | None) -> str:
    if publication is None:
        return "nothing is published yet"
    return f"publication {publication.number}: step {publication.step}, {publication.digest}"
