"""The rules for what an island sends, and the error feedback that keeps what it does not."""

from diloco_sparse.compress.base import Compressor
from diloco_sparse.compress.baselines import Dense, Pulse, TopK
from diloco_sparse.compress.visible import Visible

__all__ = ["Compressor", "Dense", "Pulse", "TopK", "Visible", "resolve"]


def resolve(compressor: str | Compressor) -> Compressor:
    """The compressor that a name stands for, with its default settings."""
    if isinstance(compressor, Compressor):
        return compressor
    for kind in (Visible, Pulse, Dense, TopK):
        if compressor == kind.__name__.lower():
            return kind()
    raise ValueError(
        'compressor must be "visible", "pulse", "dense", "topk", or an instance of a compressor, '
        f"such as Visible(), not {compressor!r}"
    )
