"""These tests run on a GPU if there is one, and otherwise on a pretend one."""

from dataclasses import replace

import pytest
import torch

interpreter = pytest.importorskip("triton.runtime.interpreter")


def call_within_a_launch(function, *arguments, **options):
    if (core := interpreter.tl.core).is_builtin(core.full):
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*arguments, **options)


@pytest.fixture(autouse=True, scope="module")
def a_faster_interpreter():
    """It spends most of its time on checks that it never reads, and on patching Triton again."""
    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_within_a_launch)
        yield


@pytest.fixture
def pretend():
    """The pretend GPU, with its counts."""
    from tests.gpu.pretend import pretend_gpu  # It needs Triton.

    if torch.cuda.is_available():
        pytest.skip("the pretend GPU cannot run beside a real one")
    with pretend_gpu() as gpu:
        yield gpu


@pytest.fixture
def gpu(request):
    """Makes "cuda" a device. It is the pretend GPU, or None if the GPU is real."""
    return None if torch.cuda.is_available() else request.getfixturevalue("pretend")
