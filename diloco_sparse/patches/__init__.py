"""Bit-exact sparse patches from a trainer to its inference workers."""

from diloco_sparse.patches.apply import apply_patch
from diloco_sparse.patches.checkpoint import saved_form
from diloco_sparse.patches.create import create_patch
from diloco_sparse.patches.follower import Follower
from diloco_sparse.patches.live import Changed
from diloco_sparse.patches.publications import PENDING, Manifest, Publication, Store
from diloco_sparse.patches.publisher import Publisher
from diloco_sparse.patches.saved import SavedView, processor_files

__all__ = [
    "PENDING",
    "Changed",
    "Follower",
    "Manifest",
    "Publication",
    "Publisher",
    "SavedView",
    "Store",
    "apply_patch",
    "create_patch",
    "processor_files",
    "saved_form",
]
