"""Compiles, with no GPU, every kernel that a function launches, with the arguments that it passes.

    python -m tests.gpu.compiling MODULE:FUNCTION...

The function is called with CPU tensors in mind. Triton's own launcher specialises and compiles
each launch, and then nothing runs: so outputs hold garbage, and the function should call the
launching functions one by one, on sound inputs. Prints JSON: for each function and
capability, the PTX by kernel name.
"""

import importlib
import json
import sys
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

CAPABILITIES = 80, 90


class NoDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps a compiler and a cache for each device.

    def get_current_stream(self, _):
        return 0


def compile_launches(target, capability):
    compiled, run = {}, JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"]
        compiled.setdefault(self.__name__, {})[kernel.hash] = kernel.asm["ptx"]

    driver.set_active(NoDriver(capability))
    module, function = target.split(":")
    with mock.patch.object(JITFunction, "run", compile_only):
        getattr(importlib.import_module(module), function)()
    return {name: list(versions.values()) for name, versions in compiled.items()}


if __name__ == "__main__":
    ptx = {t: {c: compile_launches(t, c) for c in CAPABILITIES} for t in sys.argv[1:]}
    json.dump(ptx, sys.stdout)
