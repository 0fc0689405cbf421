"""One line of `doctor`'s output."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "warn", "FAIL"]
    topic: str
    text: str
    cure: str = ""
