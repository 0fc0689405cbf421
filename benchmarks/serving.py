"""A trainer publishes 50 versions through moto's S3 server to two followers that generate text.

Each follower is a process in which one thread generates while another patches. One joins late, one
is killed and restarted, and one patch is corrupted in the bucket. The exit status is 1 unless every
rollout had the bits, the logits and the text that the trainer had at that version.
"""

import argparse
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from typing import NamedTuple
from urllib.request import Request, urlopen

import obstore
import torch
import transformers
import xxhash
from moto.server import ThreadedMotoServer
from obstore.store import from_url
from transformers import AutoModelForCausalLM, AutoTokenizer

from diloco_sparse import Follower, FormatError, Publisher

URL = "s3://weights/run"
VERSIONS, SNAPSHOT_EVERY = 50, 10
JOIN, KILL, RESTART, CORRUPT, MENDED = 15, 23, 27, 38, 41
PROMPT = "The river"
TEXTS = ["The river runs to the sea.", "Two and two make four.", "Snow falls in the winter."]
TIMEOUT = 120
PRELOAD = ["diloco_sparse.patches", "moto.server", "transformers.models.llama.modeling_llama"]
"""What the followers' processes import once, before they are forked."""


class Rollout(NamedTuple):
    bits: str
    logits: str
    text: str


class Report(NamedTuple):
    step: int
    rollout: Rollout
    refused: bool
    """Whether the follower has refused a damaged object so far."""


def load(name, dtype):
    torch.set_num_threads(1)  # Logits are the same only if the sums are split the same way.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def fingerprint(tensors):
    """Made without the digests of the code under test."""
    state = xxhash.xxh3_128()
    for tensor in tensors:
        state.update(tensor.detach().contiguous().view(torch.uint8).numpy())
    return state.hexdigest()


def roll_out(model, tokenizer):
    output = model.generate(
        **tokenizer(PROMPT, return_tensors="pt"),
        max_new_tokens=3,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    text = tokenizer.decode(output.sequences[0])
    return Rollout(fingerprint(model.parameters()), fingerprint(output.logits), text)


def serve(name, pipe):
    """A follower's process."""
    logging.getLogger("diloco_sparse").setLevel(logging.ERROR)
    model, tokenizer = load(name, torch.bfloat16), AutoTokenizer.from_pretrained(name)
    follower, refused = Follower(URL, model), threading.Event()
    follower.update()

    def generate():
        while True:
            start = time.monotonic()
            with follower.hold() as publication:
                rollout = roll_out(model, tokenizer)
            pipe.send(Report(publication.step, rollout, refused.is_set()))
            time.sleep(time.monotonic() - start)  # Leave the trainer some of the cores.

    generator = threading.Thread(target=generate, daemon=True)
    generator.start()
    while generator.is_alive():
        try:
            follower.update()
        except FormatError:
            refused.set()
        time.sleep(0.05)


class Worker:
    """The trainer's handle on a follower's process."""

    def __init__(self, name):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOAD)
        self._pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=serve, args=(name, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.reports = []

    def wait_for(self, step, *, refused=False):
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            if self._pipe.poll(1):
                self.reports.append(report := self._pipe.recv())
                if report.step >= step and report.refused >= refused:
                    return
        sys.exit(f"a follower did not serve version {step} within {TIMEOUT} s")

    def send(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()
        try:
            while True:
                self.reports.append(self._pipe.recv())
        except (EOFError, OSError):
            self._pipe.close()


def start_s3(stack):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    stack.callback(server.stop)
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_ALLOW_HTTP="true",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_REGION="us-east-1",
        DILOCO_SPARSE_KEY="none",
        no_proxy="127.0.0.1",
        NO_PROXY="127.0.0.1",
    )
    urlopen(Request(f"{endpoint}/weights", method="PUT"), timeout=TIMEOUT).close()


def corrupt(number):
    """Flip one bit of a publication's patch."""
    store = from_url(URL)
    paths = [meta["path"] for meta in obstore.list(store, "data").collect()]
    (path,) = (path for path in paths if path.startswith(f"data/{number:012d}"))
    data = bytearray(obstore.get(store, path).bytes())
    data[len(data) // 2] ^= 1
    obstore.put(store, path, bytes(data))


def train(name, lr):
    """After each AdamW step, yields the masters and what a follower must serve."""
    masters, cast = load(name, torch.float32), load(name, torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(name)
    optimizer = torch.optim.AdamW(masters.parameters(), lr=lr, fused=True)
    for step in range(VERSIONS):
        tokens = tokenizer(TEXTS[step % len(TEXTS)], return_tensors="pt").input_ids
        masters(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        cast.load_state_dict(masters.state_dict())
        yield masters, roll_out(cast, tokenizer)


def run(name, lr, stack):
    """Returns the trainer's rollouts by step, and each follower process by a label."""
    publisher = Publisher(URL, snapshot_every=SNAPSHOT_EVERY)
    expected, workers, running = {}, {}, []

    def start(label):
        workers[label] = worker = Worker(name)
        stack.callback(worker.kill)
        running.append(worker)

    for step, (masters, rollout) in enumerate(train(name, lr), 1):
        expected[step] = rollout
        if step == CORRUPT:  # Or they might fetch the patch while it is still sound.
            for worker in running:
                worker.send(signal.SIGSTOP)
        publisher.publish(masters, step)
        publisher.flush()
        if step == 1:
            start(f"A, killed at {KILL}")
        elif step == JOIN:
            start(f"B, joins at {JOIN}")
        elif step == KILL:
            running.pop(0).kill()
        elif step == RESTART:
            start(f"A, restarted at {RESTART}")
        elif step == CORRUPT:
            corrupt(step)
            for worker in running:
                worker.send(signal.SIGCONT)
        for worker in running:
            if CORRUPT <= step < MENDED:
                worker.wait_for(CORRUPT - 1, refused=True)
            else:
                worker.wait_for(step)
    return expected, workers


def spans(steps):
    """Such as "1-4, 7-9"."""
    starts = sorted(step for step in steps if step - 1 not in steps)
    ends = sorted(step for step in steps if step + 1 not in steps)
    return ", ".join(f"{start}-{end}" for start, end in zip(starts, ends, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=1e-6)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        start_s3(stack)
        expected, workers = run(arguments.model, arguments.lr, stack)

    bits, logits, _ = (len(set(column)) for column in zip(*expected.values(), strict=True))
    print(f"{len(expected)} versions: {bits} distinct in their bits and {logits} in their logits.")
    print(f"Patch {CORRUPT} is corrupt, and the next snapshot is {MENDED}.\n")
    print("| Follower | Versions served | Rollouts | Wrong bits | Wrong logits | Wrong text |")
    print("|---|---|---:|---:|---:|---:|")
    failed = False
    for label, worker in workers.items():
        pairs = [(report.rollout, expected[report.step]) for report in worker.reports]
        wrong = [sum(a[i] != b[i] for a, b in pairs) for i in range(len(Rollout._fields))]
        served = spans({report.step for report in worker.reports})
        print("|", " | ".join(map(str, (label, served, len(pairs), *wrong))), "|")
        failed |= any(wrong)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
