"""A round on a toy model, after which a real one need not wait for numba to compile."""

import torch
from torch import nn

from diloco_sparse.compress import Compressor
from diloco_sparse.exchange.team import Team
from diloco_sparse.optimizer.model import build_fragments
from diloco_sparse.optimizer.plan import Seat
from diloco_sparse.optimizer.ranks import Ranks
from diloco_sparse.optimizer.share import Share
from diloco_sparse.optimizer.storage import Storage


def rehearse(kind: type[Compressor], momentum: float) -> None:
    """Kernels are compiled for a matrix and for a vector, and with or without momentum."""
    model = nn.ParameterList([torch.ones(64, 64), torch.ones(64)])
    outer = torch.optim.SGD(model.parameters(), momentum=momentum)
    storage, ranks = Storage(torch.device("cpu"), pinned=False), Ranks(Team(), [model])
    (fragment,), *_ = build_fragments([model], [outer], kind(), storage, ranks)
    fragment.measure()
    proposal = fragment.propose(fragment.source(snapshot=False), Seat(0, frozenset(), 0, None), 0)
    payload = fragment.decode(fragment.encode(proposal.payload))
    fragment.commit([Share(payload, 0, 1.0)], proposal, alpha=0.0)
