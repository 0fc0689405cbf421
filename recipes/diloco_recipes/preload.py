"""Start-up work that the fork server does once. It must start no thread, as the server forks."""

import gc
from contextlib import suppress
from importlib import import_module

import numba

import_module("diloco_recipes.experiment")
import_module("transformers.generation.utils")
import_module("transformers.modeling_layers")
with suppress(ImportError):
    import_module("torchft")
# numba and transformers each build large tables when they are first used.
numba.njit(lambda: None)()
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()  # Otherwise each rank's garbage collector would touch, and so copy, all these objects.
