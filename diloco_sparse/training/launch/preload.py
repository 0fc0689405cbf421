"""The fork server imports this, to do once what would cost each rank seconds. No thread starts."""

import gc
from contextlib import suppress
from importlib import import_module

import numba

for name in (
    "diloco_sparse.training.launch.worker",
    "diloco_sparse.exchange.torchft",
    "transformers.generation.utils",
    "transformers.masking_utils",
    "transformers.modeling_layers",
):
    with suppress(Exception):  # A rank that needs it will say what is wrong.
        import_module(name)

# Each builds large tables when it is first used.
numba.njit(lambda: None)()
with suppress(ImportError, AttributeError):
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")

gc.freeze()  # Or each rank's collector would walk, and so copy, all of this.
