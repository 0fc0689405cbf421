"""A model that release 1 pickled whole, before its first step, names a hook in this module."""

from diloco_sparse.optimizer.fragment.buffers import _OnLoad as _OnLoad
