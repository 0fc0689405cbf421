"""Bit-exact sparse patches from a trainer to its inference workers."""

from diloco_sparse.patches.codec.apply import apply_patch
from diloco_sparse.patches.codec.create import create_patch
from diloco_sparse.patches.models.saved import SavedView, processor_files
from diloco_sparse.patches.sync.follower import Follower
from diloco_sparse.patches.sync.publications import Manifest, Publication, Store
from diloco_sparse.patches.sync.publisher import Publisher

__all__ = [
    "Follower",
    "Manifest",
    "Publication",
    "Publisher",
    "SavedView",
    "Store",
    "apply_patch",
    "create_patch",
    "processor_files",
]
