"""Bit-exact sparse patches from a trainer to its inference workers."""

from diloco_sparse.patches.codec import apply_patch, create_patch
from diloco_sparse.patches.convert import saved_form
from diloco_sparse.patches.files import place
from diloco_sparse.patches.follower import Follower
from diloco_sparse.patches.models import NAMES, SavedView, processor_files
from diloco_sparse.patches.publications import PENDING, Manifest, Publication, Store
from diloco_sparse.patches.publisher import Publisher

__all__ = [
    "NAMES",
    "PENDING",
    "Follower",
    "Manifest",
    "Publication",
    "Publisher",
    "SavedView",
    "Store",
    "apply_patch",
    "create_patch",
    "place",
    "processor_files",
    "saved_form",
]
