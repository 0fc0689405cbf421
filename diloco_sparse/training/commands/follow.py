"""`follow`: keeps a folder, and a server that reads it, current until it is stopped."""

import time
from collections.abc import Callable

from diloco_sparse import Follower, FormatError, Publication, StoreError
from diloco_sparse.integrations.servers import Server, ServerError


def update(follower: Follower, server: Server | None, to: int | None = None) -> Publication | None:
    """Update the folder while the server goes on serving, and only then have it load."""
    publication = follower.update(to)
    if server is not None and publication is not None:
        server.serve(publication)
    return publication


def keep_following(
    follower: Follower, every: float, say: Callable[[str], None], server: Server | None = None
) -> None:
    """Poll for ever, and report each change of status. The store and the server are outwaited."""
    last_status = None
    while True:
        try:
            status = describe_publication(update(follower, server))
        except (FormatError, StoreError, ServerError) as error:
            status = f"{error}; still trying"
        if status != last_status:
            say(status)
        last_status = status
        time.sleep(every)


def describe_publication(publication: Publication | None) -> str:
    if publication is None:
        return "nothing is published yet"
    return f"publication {publication.number}: step {publication.step}, {publication.digest}"
