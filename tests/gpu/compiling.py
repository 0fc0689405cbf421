"""Compiles, with no GPU, every kernel that a function launches, with the arguments that it passes.

    python -m tests.gpu.compiling MODULE:FUNCTION CAPABILITY

The function is called with CPU tensors in mind. Triton's own launcher specialises and compiles
each launch, and then nothing runs: so outputs hold garbage, and the function should call the
launching functions one by one, on sound inputs. Prints the PTX by kernel name, as JSON.
"""

import importlib
import json
import sys

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver


class NoDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, _):
        return 0


def main(target, capability):
    compiled, run = {}, JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"]
        compiled.setdefault(self.__name__, {})[kernel.hash] = kernel.asm["ptx"]

    driver.set_active(NoDriver(int(capability)))
    JITFunction.run = compile_only
    module, function = target.split(":")
    getattr(importlib.import_module(module), function)()
    json.dump({name: list(versions.values()) for name, versions in compiled.items()}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
