"""What an island's process is given, and what it tells the process that started it."""

from dataclasses import dataclass, field
from pathlib import Path

from diloco_sparse.training.config import Config
from diloco_sparse.training.data import Corpus


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Config
    corpus: Corpus
    index: int
    """The island's place in `config.islands`, which picks its shard of the data."""
    slot: int
    """Its place among this machine's islands, which picks its GPU. The first saves the model."""
    threads: int
    meeting_point: str
    """A lighthouse's http:// address, or the file:// address of a process group's store."""
    run_folder: Path
    key: bytes | None = field(repr=False)

    @property
    def name(self) -> str:
        return self.config.island_names[self.index]

    @property
    def folder(self) -> Path:
        return self.run_folder / "islands" / self.name

    @property
    def steps_per_round(self) -> int:
        return self.config.steps_per_round(self.index)


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float


@dataclass(frozen=True)
class Said:
    level: int
    text: str


@dataclass(frozen=True)
class Finished:
    digest: str
    """Of the final weights. It is the same on every island."""


@dataclass(frozen=True)
class Stopped:
    """The island was asked to stop, and has saved its state."""


@dataclass(frozen=True)
class Failed:
    reason: str


Outcome = Finished | Stopped | Failed
Event = Stepped | Said | Outcome
