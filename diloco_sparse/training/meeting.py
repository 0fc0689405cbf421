"""How islands find one another: through a lighthouse, or without torchft in a Gloo group."""

import logging
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from diloco_sparse import WaitTimeoutError, build_manager
from diloco_sparse.training.address import join_address, split_address
from diloco_sparse.training.config import Config
from diloco_sparse.training.job import Job
from diloco_sparse.training.lighthouse import has_torchft, serve_lighthouse

logger = logging.getLogger(__name__)


@contextmanager
def meeting_point(config: Config) -> Iterator[str]:
    """The run's remote lighthouse, or a meeting point on this machine for the block's length."""
    if config.site.lighthouse is not None:
        yield f"http://{join_address(*split_address(config.site.lighthouse))}"
    elif has_torchft():
        with serve_lighthouse("127.0.0.1:0", config.min_islands) as url:
            yield url
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield f"file://{Path(folder) / 'store'}"


@contextmanager
def connect(job: Job) -> Iterator[Any]:
    """An island's torchft Manager, or its process group."""
    config, site = job.config, job.config.site
    if site.lighthouse is None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    if job.meeting_point.startswith("file:"):
        dist.init_process_group(
            "gloo",
            init_method=job.meeting_point,
            rank=job.index,
            world_size=len(config.island_names),
            timeout=timedelta(seconds=config.max_wait),
        )
        yield dist.group.WORLD
        dist.destroy_process_group()
        return
    where: dict[str, Any] = {"host": "127.0.0.1"}
    if site.lighthouse is not None:
        _await_lighthouse(site.lighthouse, config.max_wait)
        where = {"host": site.host, "port": site.port, "store_port": site.store_port}
    manager = build_manager(
        job.name, job.meeting_point, min_islands=config.min_islands, timeout=site.timeout, **where
    )
    try:
        yield manager
    finally:
        manager.shutdown(wait=False)


def _await_lighthouse(address: str, max_wait: float) -> None:
    """A Manager cannot be built without its lighthouse, and sites start in any order."""
    started, notice = time.monotonic(), 0.0
    while True:
        try:
            socket.create_connection(split_address(address), timeout=5).close()
            return
        except OSError as error:
            cause = f"the lighthouse at {address} ({error})"
        waited = time.monotonic() - started
        if waited >= max_wait:
            raise WaitTimeoutError(f"gave up after max_wait = {max_wait:g} s, waiting for {cause}")
        if waited >= notice:
            logger.warning("waiting for %s", cause)
            notice += 60
        time.sleep(0.5)
