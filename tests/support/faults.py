"""Scripted faults, for islands on a real lighthouse."""

import html
import re
import time
from contextlib import closing
from http.client import HTTPConnection

from tests.support.islands import together


def once(owner, method, when, replacement):
    """Call `replacement(original, ...)` in place of the first call for which `when` holds."""
    original = getattr(owner, method)

    def patched(*arguments, **options):
        if not when(*arguments):
            return original(*arguments, **options)
        setattr(owner, method, original)
        return replacement(original, *arguments, **options)

    setattr(owner, method, patched)


def lose_vote(manager, step):
    def fail(vote):
        manager.report_error(RuntimeError("scripted"))
        return vote()

    once(manager, "should_commit", lambda: manager.current_step() == step, fail)


def break_collective(manager, step, nth):
    """The `nth` collective of the round after `step` fails on this island."""
    calls = iter(range(10**6))

    def fail(*_):
        raise RuntimeError("the link broke")

    def when(*_):
        return manager.current_step() == step and next(calls) == nth

    once(manager._pg, "alltoall_base", when, fail)


def train_all(sites, steps):
    return together(*(lambda site=site: site.train(steps) for site in sites))


def after_requests(site, count=1):
    """Return `site` once its lighthouse holds `count` islands' requests for the next quorum."""
    for _ in range(1000):
        with closing(HTTPConnection("127.0.0.1", site.manager.lighthouse_port)) as connection:
            connection.request("GET", "/status")
            page = html.unescape(connection.getresponse().read().decode())
        if any(int(n) >= count for n in re.findall(r"(\d+)/\d+ participants healthy", page)):
            return site
        time.sleep(0.02)
    raise TimeoutError(f"fewer than {count} islands have asked for a quorum")
