"""With several ranks axolotl puts each model on a GPU, and this plug-in undoes that."""

from axolotl.integrations.base import BasePlugin


class OnCpu(BasePlugin):
    def load_datasets(self, cfg, preprocess=False):
        cfg.device_map = None
