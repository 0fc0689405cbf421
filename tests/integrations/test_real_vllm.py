"""A real `vllm serve` and a real offline engine follow a store, and answer as fresh ones do."""

import json
import signal
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

from diloco_recipes.cli import app
from diloco_sparse import Follower, Publisher
from tests.support.architectures import build
from tests.support.patches import flip
from tests.support.vllm import BIN, PROMPT, needs_vllm, running, serving

pytestmark = [pytest.mark.slow, pytest.mark.process, pytest.mark.timeout(1200), needs_vllm]

OFFLINE = """
import json, sys
from vllm import LLM, SamplingParams
from diloco_sparse.integrations.vllm import WORKER_EXTENSION, Loader

if __name__ == "__main__":
    options = {"enforce_eager": True, "max_model_len": 256}
    llm = LLM("fresh-3", dtype="bfloat16", worker_extension_cls=WORKER_EXTENSION, **options)
    from diloco_sparse import Follower

    follower, answers = Follower("store", Loader(llm)), []
    greedy = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=5)
    for number in 1, 2, 3:
        follower.update(number)
        (result,) = llm.generate({"prompt_token_ids": json.loads(sys.argv[1])}, greedy)
        steps = result.outputs[0].logprobs
        answers.append([{token: p.logprob for token, p in top.items()} for top in steps])
    with open("answers.json", "w") as file:
        json.dump(answers, file)
"""


def llama(**changes):
    return build("llama", **{"hidden_size": 128, "num_hidden_layers": 2} | changes)


@pytest.fixture(scope="module")
def publisher(tmp_path_factory):
    """It has published three versions, with a step of AdamW between them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("vllm"))
        patch.setattr(signal, "signal", lambda *_: None)  # `follow` would keep pytest's signals.
        transformers.ByT5Tokenizer().save_pretrained("tokenizer")
        model, tokens = llama(), torch.tensor([PROMPT])
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        with Publisher("store", files="tokenizer", keep_snapshots=9) as publisher:
            for step in 1, 2, 3:
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                publisher.publish(model, step)
        yield publisher


@pytest.fixture(scope="module")
def server(publisher):
    Follower("store", "served").update(1)
    with serving("served") as server:
        yield server


@pytest.fixture(scope="module")
def fresh(server):
    """The answers of a server that has just started on each version."""
    answers = {1: server.log_probabilities()}
    for number in 2, 3:
        Follower("store", f"fresh-{number}").update(number)
        with serving(f"fresh-{number}") as other:
            answers[number] = other.log_probabilities()
    assert answers[1] != answers[2] != answers[3] != answers[1]
    return answers


def follow(server, *options):
    return CliRunner().invoke(
        app, ["follow", "store", "served", "--vllm", server.address, *options]
    )


def test_an_offline_engine_answers_as_a_fresh_server_after_each_update(fresh):
    Path("offline.py").write_text(OFFLINE)
    command = [BIN / "python", "offline.py", json.dumps(PROMPT)]
    with running(command, "offline.log", VLLM_WORKER_MULTIPROC_METHOD="spawn") as process:
        assert process.wait() == 0, Path("offline.log").read_text()
    assert json.loads(Path("answers.json").read_text()) == [*fresh.values()]


def test_a_server_answers_as_a_fresh_one_after_each_update_and_failure(publisher, server, fresh):
    def goes_to(number):
        assert (result := follow(server, f"--to={number}")).exit_code == 0, result.output
        assert server.version().startswith(f"step-{number}-")
        assert server.log_probabilities() == fresh[number]

    def refuses(cause):
        assert cause in (result := follow(server, "--once")).stderr, result.output
        assert server.version().startswith("step-3-")
        assert server.log_probabilities() == fresh[3]

    for number in 2, 3, 1, 2:
        goes_to(number)

    # This is how a follower leaves the server if it is killed within an update.
    server.call("/pause?mode=keep", {}), server.call("/start_weight_update", {})
    goes_to(3)

    publisher.publish(llama(seed=1), 4)
    (patch,) = Path("store/data").glob(f"{publisher.flush().number:012}-*")
    flip(patch)
    refuses("cannot be reached")

    others = {"num_hidden_layers": 1, "intermediate_size": 128, "vocab_size": 256}
    for key, value in (others | {"tie_word_embeddings": False}).items():
        publisher.publish(llama(**{key: value})), publisher.flush()
        refuses("other tensors or shapes")
