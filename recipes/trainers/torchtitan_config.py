"""A torchtitan recipe made sparse. Run it from a torchtitan checkout, with this file on PYTHONPATH.

diloco-sparse lighthouse 10.0.0.1:29510 --min-islands 2 &
export TORCHFT_LIGHTHOUSE=http://10.0.0.1:29510 ISLAND=0  # And ISLAND=1 on the other machine.
torchrun --nproc-per-node 4 -m torchtitan.train --module torchtitan_config --config debug_model
"""

import os

from torchtitan.experiments.torchft.checkpoint import TorchFTCheckpointManager
from torchtitan.experiments.torchft.trainer import FaultTolerantTrainer
from torchtitan_recipes.torchft.llama3 import llama3_torchft_replica_0

from diloco_sparse.integrations.torchtitan import sparse


def debug_model() -> FaultTolerantTrainer.Config:
    config = llama3_torchft_replica_0()
    config.fault_tolerance.replica_id = int(os.environ["ISLAND"])
    config.fault_tolerance.min_replica_size = 2
    config.checkpointer = TorchFTCheckpointManager.Config(interval=20)
    return sparse(config, compressor="visible")
