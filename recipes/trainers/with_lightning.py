"""A LightningModule as an island: it validates and saves the shared weights.

diloco-sparse lighthouse 127.0.0.1:29510 --min-islands 2 &
python with_lightning.py 127.0.0.1:29510 --shard 0 &
python with_lightning.py 127.0.0.1:29510 --shard 1
"""

import argparse
import copy
from contextlib import ExitStack
from pydoc_data.topics import topics

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchft import Manager

from diloco_sparse import SparseDiLoCo, build_manager


class NextByte(lightning.LightningModule):
    diloco: SparseDiLoCo | None = None

    def __init__(self, manager: Manager) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(256, 32), nn.Flatten(), nn.Linear(8 * 32, 256))
        self.manager, self.fitting, self.validating = manager, ExitStack(), ExitStack()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[:, :-1]), batch[:, -1])

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("held_out_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)

    def on_train_start(self) -> None:
        diloco = SparseDiLoCo(self.manager, [self], self.optimizers(), sync_every=8)
        diloco.plan(self.trainer.estimated_stepping_batches - self.global_step)
        self.diloco = self.fitting.enter_context(diloco)

    def on_train_batch_end(self, *_: object) -> None:
        if self.global_step >= self.trainer.estimated_stepping_batches:
            self.on_train_end()  # The last validation and checkpoint must include every step.

    def on_train_end(self) -> None:
        if self.diloco is not None:
            with self.fitting:
                self.diloco.finish()
            self.diloco = None

    def on_save_checkpoint(self, checkpoint: dict[str, object]) -> None:
        if self.diloco is not None:
            with self.diloco.shared_weights():
                checkpoint["state_dict"] = copy.deepcopy(self.state_dict())

    def on_validation_epoch_start(self) -> None:
        if self.diloco is not None:  # The sanity check comes before training starts.
            self.validating.enter_context(self.diloco.shared_weights())

    def on_validation_epoch_end(self) -> None:
        self.validating.close()


parser = argparse.ArgumentParser()
parser.add_argument("lighthouse", help="HOST:PORT")
parser.add_argument("--shard", type=int, required=True, choices=(0, 1))
args = parser.parse_args()

# The model guesses the next byte of Python's language reference.
rows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 9, 9)  # 8 bytes, and 1 more.
held_out, shard = DataLoader(rows[:1024], 1024), rows[1024:][args.shard :: 2]

manager = build_manager(f"island-{args.shard}", args.lighthouse, min_islands=2)
torch.manual_seed(0)
model = NextByte(manager)
folder = f"runs/lightning/island-{args.shard}"
plan = {"max_epochs": 1, "accumulate_grad_batches": 2, "val_check_interval": 100}
trainer = lightning.Trainer(default_root_dir=folder, devices=1, enable_progress_bar=False, **plan)
trainer.fit(model, DataLoader(shard, 64, shuffle=True), held_out)
(metrics,) = trainer.validate(model, held_out, ckpt_path="best", verbose=False)
print(f"held-out loss {metrics['held_out_loss']:.6f}")
manager.shutdown()
