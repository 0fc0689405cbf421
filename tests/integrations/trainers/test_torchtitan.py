"""torchtitan's debug model, loaded as its `--module` option loads it. See titan.py for the CPU."""

from importlib.util import find_spec
from pydoc_data.topics import topics

import pytest

from tests.integrations.trainers import titan
from tests.support.islands import cluster, nesterov

pytestmark = pytest.mark.skipif(
    not find_spec("torchtitan"),
    reason="pip install --no-deps -r tests/integrations/trainers/torchtitan.txt",
)

STOCK = "--module diloco_sparse.integrations.torchtitan --config llama3_torchft_replica_1"
OWN = "--module torchtitan_config --config debug_model"


@pytest.fixture
def run(processes, tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        titan.write_data("".join(topics.values())[:30_000])

    def run(*commands, **options):
        with cluster(2) as made:
            options |= {"lighthouse": f"127.0.0.1:{made.port}", "tokenizer": tiny}
            own = ({"island": i, "arguments": line.split()} for i, line in enumerate(commands))
            return processes("torchtitan", tmp_path, *(options | each for each in own))

    return run


@pytest.mark.slow
@pytest.mark.process
def test_the_debug_model_trains_sparse_and_resumes(run):
    """It begins with uneven replicas and an outer optimizer, and resumes with none given."""
    first, second = run(OWN, STOCK, outer=nesterov, interval=4, steps=(7, 4))
    assert "nesterov" in str(first.settings["outer"])
    assert first.weights == second.weights
    assert first.losses != second.losses and min(first.losses[-5:]) < first.losses[0] - 1
    rounds = [(r.round, r.fragment, len(r.contributors)) for r in first.reports]
    assert rounds == [(1, 0, 2), (2, 1, 2), (3, 0, 2), (4, 1, 2), (5, 0, 1)]
    assert all(8 * r.bytes_sent < r.dense_bytes for r in first.reports)

    first, second = run(OWN, OWN, load_step=4, interval=5)  # Only replica 0 has a checkpoint.
    assert first.weights == second.weights
    assert [(r.round, r.healed) for r in second.reports] == [(3, None), (4, None), (5, None)]

    resumed = run(OWN, OWN, load_step=5, interval=5)  # Each has its own, from within a round.
    assert [replica.weights for replica in resumed] == 2 * [first.weights]
