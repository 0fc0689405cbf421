from contextlib import ExitStack

import pytest


@pytest.fixture
def start(monkeypatch):
    """A function that runs a function in a new process."""
    from diloco_sparse.training.launch.supervisor import _process_context

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    context = _process_context()  # A process has one fork server, so it must suit the commands too.
    with ExitStack() as stack:

        def start(function, *arguments):
            process = context.Process(target=function, args=arguments)
            process.start()
            stack.callback(process.kill)
            return process

        yield start
