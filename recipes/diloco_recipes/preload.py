"""Start-up work that the fork server does once. It must start no thread, as the server forks."""

import gc
from contextlib import suppress
from importlib import import_module

import numba

for name in ("transformers.generation.utils", "transformers.modeling_layers", "torchft"):
    with suppress(ImportError):  # torchft is optional.
        import_module(name)
# numba and transformers each build large tables when they are first used.
numba.njit(lambda: None)()
with suppress(ImportError, AttributeError):
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()  # Otherwise each rank's garbage collector would touch, and so copy, all these objects.
