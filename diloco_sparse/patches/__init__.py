"""Bit-exact sparse patches from a trainer to its inference workers. See docs/patches.md."""

from diloco_sparse.patches.apply import apply_patch
from diloco_sparse.patches.create import create_patch
from diloco_sparse.patches.follower import Follower
from diloco_sparse.patches.publisher import Publisher
from diloco_sparse.patches.store import Publication

__all__ = ["Follower", "Publication", "Publisher", "apply_patch", "create_patch"]
