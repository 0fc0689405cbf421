"""The kernels compile for A100 and H100, into instructions that round as a CPU does."""

import json
import os
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.process

LAUNCHERS = [
    "tests.gpu.test_kernels:launch_all",
    "tests.gpu.test_patches:launch_all",
]


@pytest.fixture(scope="module")
def compiled():
    """All the PTX, from one process that does not use Triton's interpreter."""
    command = [sys.executable, "-m", "tests.gpu.compiling", *LAUNCHERS]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("capability", ["80", "90"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_kernels_compile(compiled, launcher, capability):
    kernels = compiled[launcher][capability]
    assert kernels
    for name, versions in kernels.items():
        for ptx in versions:
            assert f".target sm_{capability}" in ptx
            # Fused, approximate, flushing subnormals, or free to be fused later for want of `.rn`.
            loose = r"\b(?:fma|mad)\S*\.f32|\S+\.(?:approx|full|ftz)\b\S*|\b(?:add|sub|mul)\.f32"
            if name in ("_surplus", "_row_means"):  # The own outer step is private to an island.
                loose = r"\b(?:add|sub|mul)\.f32"
            assert not re.findall(loose, ptx), name
