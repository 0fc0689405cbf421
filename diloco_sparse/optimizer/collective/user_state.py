"""The states that the user registered with the Manager, such as a scheduler's, in a heal."""

import logging
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.errors import FormatError
from diloco_sparse.exchange.coordinator import Coordinator
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.wire import pytree

logger = logging.getLogger("diloco_sparse")


class UserState:
    """Splits the registered states into skeletons and tensors, and puts them together again.

    A heal by copy carries all of them. A heal by replay carries only single values, such as a
    learning rate, and the receiver keeps its own larger tensors.
    """

    def __init__(self, island: Island, coordinator: Coordinator) -> None:
        self._island, self._coordinator, shared = island, coordinator, island.shared
        parameters: list[Tensor] = [param.parameter for param in shared.params.values()]
        parameters += [*shared.frozen.values(), *shared.borrowed.values()]
        self._sharded = list(filter(shards.is_sharded, parameters))

    def flatten(self, *, only_settings: bool = False) -> tuple[dict[str, bytes], dict[str, Tensor]]:
        """This island's skeletons by key, and their tensors by path."""
        skeletons: dict[str, bytes] = {}
        tensors: dict[str, Tensor] = {}
        for key, state in self._coordinator.user_state().items():
            try:
                skeletons[key], found = pytree.flatten(state, f"state {key!r}")
            except TypeError as error:
                raise ValueError(f"no heal could carry what the Manager holds: {error}") from None
            tensors |= {p: t for p, t in found.items() if not only_settings or _is_setting(p, t)}
        return skeletons, tensors

    def unflatten(
        self, skeletons: Mapping[str, bytes], tensors: dict[str, Tensor]
    ) -> dict[str, Any]:
        """A donor's states, from all of its tensors."""
        return {k: pytree.unflatten(each, tensors, self._sharded) for k, each in skeletons.items()}

    def with_settings(
        self, skeletons: Mapping[str, bytes], settings: dict[str, Tensor]
    ) -> dict[str, Any]:
        """A donor's states, from its single values and this island's larger tensors."""
        (own, tensors), states = self.flatten(), {}
        for key in own:
            try:
                states[key] = pytree.unflatten(skeletons[key], tensors | settings, self._sharded)
            except (KeyError, FormatError):
                logger.warning("%r keeps its own state %r after a replay", self._island.name, key)
        return states

    def load(self, states: Mapping[str, Any]) -> None:
        with ExitStack() as stack:
            # An outer optimizer that is registered too would cast its state as it loads.
            for outer in self._island.shared.outers:
                stack.enter_context(outer.protected())
            self._coordinator.load_user_state(states)


def _is_setting(path: str, tensor: Tensor) -> bool:
    """Whether a registered tensor is a single value that describes no parameter's past.

    Adam's `step` lies under the optimizer's "state", and must stay with the moments that it counts.
    """
    return tensor.numel() == 1 and not re.search(r"\['state'\]\[.+\]\[", path)
