"""The weight-transfer engine by which `vllm serve` loads a followed folder.

The follower beside the server downloads and verifies. So a worker needs no key and no credentials,
and a machine holds one copy of the weights however many workers it has.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import base

from diloco_sparse.integrations.engines import require_version
from diloco_sparse.integrations.vllm import NEWEST, OLDEST, repack_head, require_reloadable

require_version("vllm", OLDEST, NEWEST)  # A server with this backend imports it as it starts.


@dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    """What the server is asked before it is paused."""

    folder: str


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    folder: str
    digest: str


class FolderEngine(base.WeightTransferEngine):  # type: ignore[misc]
    """Reloads in a single call, so that a follower which dies cannot leave half a model."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        start = Path(self.model_config.model)
        self._shapes = _shapes(start) if (start / "publication.json").exists() else None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        require_reloadable(self.model, self.vllm_config)
        _read(Path(init_info.folder, "publication.json"))
        # vLLM would skip a missing tensor, cut a larger one, and fail halfway at a smaller one.
        # Another quantization, or a head that is no longer tied, shows in the tensors too.
        if self._shapes != _shapes(Path(init_info.folder)):
            began = "with other tensors or shapes" if self._shapes else "on no followed folder"
            raise ValueError(f"vLLM started {began}; restart it on {init_info.folder}")

    def receive_weights(self, update_info: UpdateInfo) -> None:
        from vllm.model_executor.model_loader.reload.inplace import reload_weights

        folder, digest = Path(update_info.folder), update_info.digest
        marker = _read(folder / "publication.json")
        tensors = sorted(load_file(folder / "model.safetensors").items())  # Maps outlast files.
        swapped = marker != _read(folder / "publication.json")
        if swapped or marker["digest"] != digest or not marker["whole"]:
            raise ValueError(f"{folder} does not hold the weights {digest} on this machine")
        try:
            reload_weights(self.vllm_config, self.model, iter(tensors), None, True)
            repack_head(self.model)
        except Exception as error:  # vLLM cannot roll back, and would go on after an exception.
            raise SystemExit(f"the weights are half loaded, so vLLM stops: {error!r}") from error

    def shutdown(self) -> None:
        """There is nothing to release, and nothing to do around a reload."""

    start_weight_update = finish_weight_update = shutdown


def _shapes(folder: Path) -> dict[str, object]:
    return {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise ValueError(f"this worker cannot read {path}: {error.strerror}") from None
