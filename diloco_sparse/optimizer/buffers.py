"""The rule for module buffers, such as BatchNorm's statistics.

A persistent buffer travels whole, and only from the islands on which it changed. A floating-point
one becomes the weighted mean of what they sent; any other takes the value of the lowest name.
"""

import sys
import weakref
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from diloco_sparse.wire.primitives import digest, tensor_bytes
from diloco_sparse.wire.pytree import Spec


class Buffer:
    """One persistent buffer of a module, and the value that the islands last agreed on."""

    def __init__(self, name: str, owner: nn.Module, attribute: str) -> None:
        self.name, self._owner, self._attribute = name, owner, attribute
        self.spec = Spec.of(name, self.live)
        self.shared: Tensor | None = None
        """The agreed value. A buffer that never changes costs no copy."""
        self._take_as_start()
        # The first inner step would be too late: a forward pass has changed the buffer by then.
        self._hook = owner.register_load_state_dict_post_hook(OnLoad(self._take_as_start))

    def _take_as_start(self) -> None:
        self.digest = digest(tensor_bytes(self.live))
        """The digest of the agreed value, which at first is the one that the module was given."""

    @property
    def live(self) -> Tensor:
        tensor: Tensor = getattr(self._owner, self._attribute)
        return tensor

    def start(self) -> None:
        """Stop taking loaded values as the start. From now on they are changes like any other."""
        self._hook.remove()

    def change(self) -> Tensor | None:
        """A copy of the live value, if it is not the agreed one."""
        if (spec := Spec.of(self.name, self.live)) != self.spec:
            raise ValueError(
                f"buffer {self.name!r} became {spec.dtype} {list(spec.shape)} after SparseDiLoCo "
                "was built; cast the model first, or register the buffer with persistent=False"
            )
        unchanged = digest(tensor_bytes(self.live)) == self.digest
        return None if unchanged else self.live.detach().to("cpu", copy=True)

    def parse(self, raw: bytes) -> Tensor:
        value = self.spec.empty()
        tensor_bytes(value).data[:] = raw
        return value

    def merge(self, values: Sequence[Tensor], weights: Sequence[float]) -> None:
        """Agree on what the islands sent, given in the order of their names."""
        merged = values[0]
        if merged.is_floating_point() and len(values) > 1:
            terms = (value.double() * weight for value, weight in zip(values, weights, strict=True))
            merged = (sum(terms, merged.new_zeros(())) / sum(weights)).to(merged.dtype)
        self.shared, self.digest = merged, digest(tensor_bytes(merged))

    def restart(self) -> None:
        """Give the module the agreed value."""
        if self.shared is not None:
            self.live.detach().copy_(self.shared)


class OnLoad:
    """A module's hook for `load_state_dict`, which calls a method without keeping it alive."""

    def __init__(self, method: Callable[[], None] | None = None) -> None:
        self._method = method and weakref.WeakMethod(method)

    def __call__(self, *_: object) -> None:
        if method := self._method and self._method():
            method()

    def __reduce__(self) -> tuple[object, tuple[str, str]]:
        """A copy or a pickle of the model gets a built-in that ignores its arguments."""
        return getattr, ("", "format")


# Models that earlier releases pickled whole name the hook like this, in either of two modules.
_OnLoad = OnLoad
sys.modules["diloco_sparse.optimizer.fragment.buffers"] = sys.modules[__name__]


def is_finite(tensor: Tensor) -> bool:
    return bool((tensor if tensor.element_size() > 1 else tensor.float()).isfinite().all())
