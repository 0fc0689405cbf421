"""A plug-in that makes axolotl's trainer an island, as the YAML's section `diloco_sparse` says."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel


class SparseDiLoCoArgs(BaseModel):
    diloco_sparse: dict[str, Any]


class SparseDiLoCoPlugin(BasePlugin):  # type: ignore[misc]
    def register(self, cfg: Any) -> None:
        """Refuse bad settings before the data and the model are loaded."""
        if cfg.get("relora") or cfg.get("lisa_n_layers"):
            raise ValueError("sites cannot use ReLoRA or LISA, which change what is trained")
        if "store_options" in (cfg.get("diloco_sparse") or ()):
            raise ValueError(
                "axolotl copies the YAML into its model card, and store_options may hold secrets: "
                "configure the store in the environment"
            )
        self.add_callbacks_post_trainer(cfg, None)

    def get_input_args(self) -> str:
        return f"{__name__}.SparseDiLoCoArgs"

    def add_callbacks_post_trainer(self, cfg: Any, trainer: Any) -> list[Any]:
        # If this module could not be imported, axolotl would only log that, and train alone.
        from diloco_sparse.integrations.huggingface import SparseDiLoCoCallback

        return [SparseDiLoCoCallback.from_settings(cfg.get("diloco_sparse"))]
