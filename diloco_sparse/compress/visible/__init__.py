"""The default compressor. Read `spec.py` first: the other files compute its bits quickly."""

from diloco_sparse.compress.visible.rule import Visible

__all__ = ["Visible"]
