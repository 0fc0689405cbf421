import gc
import os
import sys
import tempfile
from contextlib import ExitStack

# Before torchft or Gloo is loaded.
os.environ.setdefault("RUST_LOG", "error")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
os.environ.pop("DILOCO_SPARSE_KEY", None)
os.environ.pop("DILOCO_SPARSE_KEY_FILE", None)
# Tokenized corpora stay out of the user's cache.
os.environ["HF_ASSETS_CACHE"] = (_cache := tempfile.TemporaryDirectory()).name

import hypothesis
import pytest
import torch

pytest_plugins = ["tests.support.clouds"]

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton, as transformers does.

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_itemcollected(item):
    """Only `make test-all` installs Azurite, which a case named "azure" starts."""
    if hasattr(item, "callspec") and "azure" in item.callspec.id.split("-"):
        item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # Or every collection would walk all that the test modules have imported.


@pytest.fixture(autouse=True)
def one_core(request):
    """Islands on threads pass the GIL back and forth, which is much cheaper within one core."""
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if not worker or sys.platform != "linux" or request.node.get_closest_marker("process"):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture
def start(monkeypatch):
    """A function that runs a function in a new process."""
    from diloco_recipes.launch import process_context

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    context = process_context()  # A process has one fork server, so it must suit the commands too.
    with ExitStack() as stack:

        def start(function, *arguments):
            process = context.Process(target=function, args=arguments)
            process.start()
            stack.callback(process.kill)
            return process

        yield start
