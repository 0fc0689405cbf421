"""Publishes a run's shared weights for `SparseDiLoCo.publish_to`.

The leader of a round publishes it. Every island sees to it that the first and the last are there.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import nullcontext
from functools import partial
from itertools import starmap

import torch
from torch import Tensor, nn

from diloco_sparse import shards
from diloco_sparse.errors import StoreError
from diloco_sparse.optimizer.island import Island
from diloco_sparse.patches import PENDING, Publication, Publisher
from diloco_sparse.patches.codec import Decoder, Encoder
from diloco_sparse.patches.convert import Deferred
from diloco_sparse.patches.format import Patch
from diloco_sparse.patches.tensors import Weights
from diloco_sparse.wire.primitives import Bytes, concatenate

_PATIENCE, _WEIGHTS_A_SECOND = 10.0, 10**7
"""An island waits so many seconds for the leader's last upload, and longer for more weights."""
Dtypes = dict[Tensor, torch.dtype]


class Publishing:
    """An island's publishers. All of its ranks call each method together."""

    def __init__(self, island: Island) -> None:
        self._island, self._model, self._ranks = island, island.model, island.ranks
        self.publishers: dict[Publisher, nn.Module] = {}
        self._begun_as: str | None = None
        self._leads = False
        self._ahead: set[Publication] = set()
        """What was ahead of the island at its start, perhaps from before a rollback."""
        shared = island.shared
        self._trained = set[Tensor](shared.trained.values())
        owned = sum(self._ranks.all_gather(shared.size, int))
        self._is_one_model = owned == sum(tensor.numel() for tensor in self._trained)
        """Whether all ranks train the same weights, and one owns each. Pipeline stages do not."""
        tensors = *self._trained, *shared.all_frozen.values()
        is_apart = not (shared.borrowed or any(map(shards.is_sharded, tensors)))
        self._is_alone = self._ranks.size == 1 or all(self._ranks.all_gather(is_apart, bool))
        """Whether no rank needs another's weights: it is the only one, or a whole stage."""
        self._assemblies: dict[Publisher, _Assembly] = {}

    def add(self, publisher: Publisher, model: nn.Module) -> None:
        """Parameters that `precision_by_name` sets apart as FP32 are published as they are."""
        shared = self._model.shared
        if getattr(shared.fragment.compressor, "precision", "fp32") != "fp32":
            own = [name for name, param in shared.params.items() if param.precision == "fp32"]
            exact = set().union(*self._ranks.all_gather(own, list[str]))
            publisher.converter.exact |= {shared.trained[n] for n in exact & shared.trained.keys()}
        self.publishers[publisher], self._begun_as = model, None

    def begin(self, round: int, run: str | None) -> None:
        """Publish the weights that training starts from, unless the store is further on."""
        run = run or PENDING
        if self._begun_as in (None, PENDING) and self._begun_as != run:
            self._publish(round, run, unless=partial(self._is_behind, round, run))
            self._begun_as = run

    def after_round(self, round: int, run: str | None, *, leads: bool) -> None:
        """Publish a committed round, if this island has the lowest name among its members."""
        self._begun_as, self._leads = run, leads
        if leads:
            self._publish(round, run)

    def finish(self, round: int, run: str | None) -> None:
        """Return once the store has the run's last round, from the leader or else from here."""
        self._publish(round, run, unless=partial(self._await_end, round, run or PENDING))
        wait(self._island.guard.readers)  # The first rank may still need this one's parts.
        for publisher in self.publishers:
            publisher.flush()
            last = publisher.newest(run or PENDING) if self._ranks.rank == 0 else None
            if last is not None and last.step == round:
                publisher.finish(last)

    def _is_behind(self, round: int, run: str, publisher: Publisher) -> bool:
        newest = publisher.newest(run)
        if newest is not None and newest.step > round:
            self._ahead.add(newest)
        return newest in self._ahead

    def _await_end(self, round: int, run: str, publisher: Publisher) -> bool:
        publisher.flush()
        model = self.publishers[publisher]
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        deadline = time.monotonic() + _PATIENCE + trained / _WEIGHTS_A_SECOND
        while not (newest := publisher.newest(run)) or newest.step < round or newest in self._ahead:
            if self._leads or time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True

    def _publish(
        self, round: int, run: str | None, unless: Callable[[Publisher], bool] | None = None
    ) -> None:
        is_first, is_alone = self._ranks.rank == 0, self._is_alone
        for publisher, model in self.publishers.items():
            needed = False
            try:
                dtypes = publisher.converter.dtypes(model) if is_alone or self._is_one_model else {}
                needed = not (is_first and unless and unless(publisher))
            finally:
                needed = all(self._ranks.all_gather(needed, bool))
            if not needed:
                continue
            with nullcontext() if dtypes else self._model.shared_weights():
                try:
                    deferred = self._deferred(model, from_anchors=bool(dtypes))
                    if dtypes and not is_alone:
                        deferred = self._assembled(deferred, publisher, dtypes)
                    if is_first or is_alone or not (dtypes or self._model.ownership.replicas):
                        publisher.publish(deferred, round, run=run)
                finally:
                    # The other ranks wait here, on Gloo, where no NCCL watchdog runs out.
                    self._ranks.all_gather(None, None)

    def _deferred(self, model: nn.Module, *, from_anchors: bool) -> Deferred:
        """The shared state stands still until its next change, which waits for its readers."""
        shared = self._model.shared
        still = {b.live: b.shared for b in shared.buffers.values() if b.shared is not None}
        still |= {param.parameter: param.anchor for param in shared.params.values()}
        start = partial(self._island.start_aside, name="diloco-sparse-publish", holds=True)
        return Deferred(model, start, still if from_anchors else {})

    def _assembled(self, own: Deferred, publisher: Publisher, dtypes: Dtypes) -> Deferred:
        """Start to send this rank's parts. The first rank publishes once it has them all."""
        dtypes = {t: d for t, d in dtypes.items() if t in self._trained or shards.is_sharded(t)}
        if not (assembly := self._assemblies.get(publisher)) or assembly.dtypes != dtypes:
            assembly = self._assemblies[publisher] = _Assembly(self._island, dtypes)
        wait([*publisher.taking, *assembly.updating])
        update = own.start(partial(assembly.update, own.still, self._trained))
        assembly.updating = [update]

        def after_update(take: Callable[[], None]) -> None:
            update.result()
            take()

        still = {**own.still, **assembly.whole}
        return Deferred(own.model, lambda take: own.start(partial(after_update, take)), still)


class _Assembly:
    """Whole weights on the first rank's host, which each rank patches with its own parts."""

    def __init__(self, island: Island, dtypes: Dtypes) -> None:
        self._shared, self._ranks, self.dtypes = island.shared, island.ranks.another(), dtypes
        held = dtypes.items() if self._ranks.rank == 0 else ()
        self.whole = {t: torch.empty(t.shape, dtype=dtype, device="cpu") for t, dtype in held}
        self._sent: dict[Tensor, Tensor] = {}
        """This rank's trained parts as they were last sent. They lie beside their anchors."""
        self._frozen_digest = b""
        self.updating: list[Future[None]] = []

    def update(self, anchors: Mapping[Tensor, Tensor], trained: set[Tensor]) -> None:
        """After a failure on any rank all raise, and the next call sends everything."""
        whole, failure = [*self.whole.values()], None
        try:
            for message in self._ranks.to_first(self._patches(anchors, trained)):
                (name,) = (patch := Patch(message, None)).schema
                number, *ranges = json.loads(name)
                block = whole[number][tuple(starmap(slice, ranges))]
                weights = Weights.of({name: (packed := block.contiguous())})
                Decoder(patch, weights).rebuild(weights)
                block.copy_(packed)
        except Exception as error:
            failure = StoreError(f"the ranks could not gather what they publish: {error!r}")
            deque(self._ranks.to_first(iter(())), maxlen=0)
        if worst := self._ranks.worst(failure):
            self._sent, self._frozen_digest = {}, b""
            raise worst

    def _patches(self, anchors: Mapping[Tensor, Tensor], trained: set[Tensor]) -> Iterator[Bytes]:
        """One for each part, named by its place. Frozen parts are sent again only after a heal."""
        before, self._frozen_digest = self._frozen_digest, self._shared.frozen_digest()
        for number, (tensor, dtype) in enumerate(self.dtypes.items()):
            if tensor in anchors or (tensor not in trained and before != self._frozen_digest):
                held = anchors.get(tensor, shards.local(tensor))
                part = held.to(tensor.dtype).to(dtype, copy=True)
                sizes = zip(shards.corner(tensor), part.shape, strict=True)
                name = json.dumps([number, *((at, at + size) for at, size in sizes)])
                old = Weights.of({name: self._sent[tensor]}) if tensor in self._sent else None
                yield concatenate(Encoder(old, Weights.of({name: part})).frames(None))
                self._sent |= {tensor: part} if tensor in anchors else {}
