"""The weight-transfer engine by which `vllm serve` loads a followed folder.

The follower beside the server downloads and verifies. So a worker needs no key and no credentials,
and a machine holds one copy of the weights however many workers it has.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from diloco_sparse.integrations.vllm import require_reloadable


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    """What the server is asked before it is paused."""

    folder: str


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    folder: str
    digest: str


class FolderEngine(WeightTransferEngine):  # type: ignore[misc]
    """It loads within vLLM's reload, which repacks, quantizes and derives as at the start."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        require_reloadable(self.model)
        _marker(Path(init_info.folder))

    def start_weight_update(self) -> None:
        from vllm.model_executor.model_loader.reload import start_reload

        start_reload(self.model)

    def receive_weights(self, update_info: UpdateInfo) -> None:
        folder = Path(update_info.folder)
        self.model.load_weights(_tensors(folder, update_info.digest))

    def finish_weight_update(self) -> None:
        from vllm.model_executor.model_loader.reload import finish_reload

        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """There is nothing to release."""


def _tensors(folder: Path, digest: str) -> Iterator[tuple[str, Tensor]]:
    def require_version() -> None:
        if (marker := _marker(folder))["digest"] != digest or not marker["whole"]:
            raise ValueError(f"{folder} does not hold the weights {digest} on this machine")

    require_version()
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in sorted(file.keys()):
                yield name, file.get_tensor(name)
    require_version()


def _marker(folder: Path) -> dict[str, object]:
    try:
        return dict(json.loads((folder / "publication.json").read_bytes()))
    except OSError as error:
        raise ValueError(f"this worker cannot read {folder}: {error.strerror}") from None
