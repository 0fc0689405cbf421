"""Refuses an inference engine that is older than the code which drives it."""

import re
import sys


def require_version(engine: str, oldest: tuple[int, int]) -> None:
    """Check the copy of the engine that runs in this process."""
    found = getattr(sys.modules.get(engine), "__version__", None)
    if found and tuple(map(int, re.findall(r"\d+", found))) < oldest:
        raise ValueError(f"{engine} {found} is too old: install {oldest[0]}.{oldest[1]} or later")
