"""A round on a toy model, after which a real one need not wait for numba to compile."""

import torch
from torch import nn

from diloco_sparse.compress import Compressor
from diloco_sparse.compress.base import Assignment, InnerLoop
from diloco_sparse.optimizer.fragment.fragment import build_fragments
from diloco_sparse.optimizer.fragment.ownership import Ownership
from diloco_sparse.optimizer.fragment.storage import Storage
from diloco_sparse.optimizer.report import Stopwatch
from diloco_sparse.optimizer.state.private import PrivateState
from diloco_sparse.optimizer.state.replay_log import Update
from diloco_sparse.optimizer.state.shared import SharedState
from diloco_sparse.ranks import RankGroup


def warm_up_kernels(compressor: Compressor) -> None:
    """Compile the kernels for a matrix and for a vector, with outer momentum and without."""
    matrix, vector = model = nn.ParameterList([torch.ones(64, 64), torch.ones(64)])
    outer = torch.optim.SGD([{"params": matrix, "momentum": 0.9}, {"params": vector}])
    storage, ownership = Storage(torch.device("cpu"), pinned=False), Ownership(RankGroup(), [model])
    shared = SharedState(build_fragments([model], [outer], compressor, storage, ownership))
    private, fragment = PrivateState("", shared, compressor, storage, InnerLoop(1)), shared.fragment
    fragment.update_digest()
    local = fragment.local_weights()
    proposal = private.proposer.propose(fragment, local, Assignment(slot=0), Stopwatch())
    updates = [Update("", 1.0, proposal.body.data)]
    shared.commit(updates, shared.decode(updates, known={}), private.prepare_commit(proposal, {}))
