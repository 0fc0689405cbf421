"""Start-up work that the fork server does once, and that would cost each rank seconds.

Nothing here may start a thread, as the server forks afterwards.
"""

import gc
from contextlib import suppress
from importlib import import_module

import numba

for name in (
    "diloco_recipes.launch",
    "diloco_sparse.exchange.torchft",
    "transformers.generation.utils",
    "transformers.modeling_layers",
):
    with suppress(Exception):  # A rank that needs the module will import it again and report.
        import_module(name)

# numba and transformers each build large tables when they are first used.
numba.njit(lambda: None)()
with suppress(ImportError, AttributeError):
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")

gc.freeze()  # Otherwise each rank's garbage collector would touch, and so copy, all these objects.
