"""An island that trains nothing: it follows a bucket's log to its end, and exports the result."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from diloco_sparse import Bucket
from diloco_sparse.training.inputs.model import build_model, distribute_model, trainable
from diloco_sparse.training.island.export import export_model, weights_digest
from diloco_sparse.training.island.rendezvous import form_groups
from diloco_sparse.training.island.sync import build_diloco
from diloco_sparse.training.runtime.job import Event, Finished, Job

logger = logging.getLogger(__name__)


def export_newest(
    output: Path, agreed: dict[str, str], job: Job, _: Callable[[Event], None]
) -> Finished:
    """`agreed` has the run's settings that depend on its data, which this island does not read."""
    config, device = job.config, torch.device("cpu")
    groups, model = form_groups(job, device), build_model(config)
    forward = distribute_model(model, config, device, groups.compute)
    bucket = Bucket(str(config.site.bucket), island_group=groups.ranks.backend, read_only=True)
    diloco = build_diloco(job, bucket, forward, [torch.optim.SGD(trainable(model))])
    diloco.require_same(agreed)
    diloco.catch_up()
    logger.info(
        "round    %d of %d", min(diloco.round // config.fragments, config.rounds), config.rounds
    )
    digest = weights_digest(model)
    export_model(job, model, output)
    return Finished(digest)
