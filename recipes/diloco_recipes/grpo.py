"""GRPO: its loss, its sampler, the workers that sample from published weights, and its steps."""

import logging
import math
import multiprocessing
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from diloco_recipes import models
from diloco_recipes.corpus import Corpus, Prompt, batched
from diloco_recipes.errors import describe
from diloco_recipes.launch import Job, cause_of_death, start_process
from diloco_recipes.records import Published, RunLogger
from diloco_recipes.schema import Config
from diloco_recipes.sites import SiteData
from diloco_recipes.sources import load_function
from diloco_sparse import DiLoCoError, Follower, Publisher, SparseDiLoCo, WaitTimeoutError
from diloco_sparse.keys import NO_KEY
from diloco_sparse.patches import Manifest, SavedView, Store

logger = logging.getLogger(__name__)
_SPAWN = multiprocessing.get_context("spawn")  # An island has threads, and maybe CUDA.
_TRIES = 3  # How many workers may be lost on one request before it is given up.
# transformers renamed the cache's keyword, and a model silently ignores one that it does not know.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
Rows = Sequence[Sequence[int]]


class Answer(NamedTuple):
    tokens: tuple[int, ...]
    log_probs: tuple[float, ...]  # Of each token, under the weights that sampled it.
    reward: float = 0.0


Group = tuple[Sequence[int], list[Answer]]  # A prompt's tokens, and the answers to it.
Rollout = tuple[int, list[Group]]  # The round whose shared weights gave the samples, and those.


def grpo_loss(model: Any, groups: Sequence[Group], *, temperature: float, clip: float) -> Tensor:
    """The clipped surrogate and any router loss, summed over tokens. A group's rewards must differ.

    The ratio is to the sampler's own probabilities. So it corrects both for weights that are some
    rounds old and for their rounding to BF16, and the clip drops what has drifted too far.
    """
    distinct, terms = [], []
    for _, answers in groups:
        rewards, counts = [answer.reward for answer in answers], Counter(answers)
        mean, std = fmean(rewards), pstdev(rewards)
        distinct.append([answer.tokens for answer in counts])
        for answer, count in counts.items():
            terms += [(old, count * (answer.reward - mean) / std) for old in answer.log_probs]
    current = log_probs(model, [prompt for prompt, _ in groups], distinct, temperature)
    sampled, advantage = current.new_tensor(terms).T
    ratio = (current - sampled).exp()
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).sum()
    if weight := models.router_weight(model):  # transformers computes it only without a cache.
        rows = _padded(model, [[*p, *a.tokens] for p, answers in groups for a in answers], "right")
        options = {"output_router_logits": True, "use_cache": False, "logits_to_keep": 1}
        output = model(rows.clamp(min=0), attention_mask=(mask := rows.ge(0).long()), **options)
        tokens = sum(len(answer.tokens) for _, answers in groups for answer in answers)
        loss = loss + weight * tokens * models.balancing_loss(model, output, mask)
    return loss


def log_probs(model: Any, prompts: Rows, answers: Sequence[Rows], temperature: float) -> Tensor:
    """The log-probabilities of all the answers' tokens, concatenated, with gradients."""
    decoder = _Decoder(model, prompts, [len(group) for group in answers])
    rows = [answer for group in answers for answer in group]
    tokens = _padded(model, rows, "left" if decoder.is_recurrent else "right")
    if decoder.is_recurrent:  # Its state is overwritten in place, so no gradient passes a cache.
        whole = [[*p, *a[:-1]] for p, group in zip(prompts, answers, strict=True) for a in group]
        logits = _Decoder(model, whole, [1] * len(whole), keep=tokens.shape[1]).first
    else:
        logits = decoder.first.index_select(0, decoder.prompt_of_row)
        if tokens.shape[1] > 1:
            logits = torch.cat([logits, decoder.read(tokens[:, :-1].clamp(min=0))], 1)
    scores: Tensor = (logits[tokens >= 0].float() / temperature).log_softmax(-1)
    return scores.gather(1, tokens[tokens >= 0][:, None])[:, 0]


@torch.no_grad()
def sample(
    model: Any, prompts: Rows, count: int, max_tokens: int, temperature: float, stop: list[int]
) -> list[list[Answer]]:
    """Sample `count` answers to each prompt, or at temperature 0 give the greedy one.

    `generate` would apply the generation config's top-k and penalties, which training does not.
    """

    def draw(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        scores = (logits[:, 0].float() / (temperature or 1)).log_softmax(-1)
        drawn = scores.exp().multinomial(count, True) if temperature else scores.argmax(-1, True)
        return drawn.reshape(-1, 1), scores.gather(1, drawn).reshape(-1, 1)

    decoder, answers = _Decoder(model, prompts, [count] * len(prompts)), []
    tokens, scores = draw(decoder.first, count)
    stops = tokens.new_tensor(stop)
    while tokens.shape[1] < max_tokens and not torch.isin(tokens, stops).any(1).all():
        token, score = draw(decoder.read(tokens[:, -1:]), 1)
        tokens, scores = torch.cat([tokens, token], 1), torch.cat([scores, score], 1)
    for row, logs in zip(tokens.tolist(), scores.tolist(), strict=True):
        end = next((at + 1 for at, token_id in enumerate(row) if token_id in stop), None)
        answers.append(Answer(tuple(row[:end]), tuple(logs[:end])))
    return [answers[start : start + count] for start in range(0, len(answers), count)]


def _padded(model: Any, sequences: Rows, side: str) -> Tensor:
    rows = [torch.tensor(sequence, device=model.device) for sequence in sequences]
    return pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)


class _Decoder:
    """Reads each prompt once, and shares its cache among the `counts[i]` rows that continue it."""

    def __init__(self, model: Any, prompts: Rows, counts: list[int], keep: int = 1) -> None:
        tokens = _padded(model, prompts, "left")
        self._model, self._mask, self._branched = model, (tokens >= 0).long(), False
        self._cache: Any = None
        self.prompt_of_row = torch.repeat_interleave(torch.tensor(counts, device=model.device))
        self.first = self._forward(tokens.clamp(min=0), keep)  # Logits of the last `keep` tokens.
        kinds = set(map(type, getattr(self._cache, "layers", [None])))
        self.is_recurrent = not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        self._attends = any(issubclass(kind, DynamicLayer) for kind in kinds)

    def read(self, tokens: Tensor) -> Any:
        """Append these tokens, and return the logits that follow each."""
        if not self._branched:  # Copy the cache lazily: one-token answers never need that.
            self._cache.reorder_cache(self.prompt_of_row)
            self._mask, self._branched = self._mask[self.prompt_of_row], True
        new = torch.ones_like(tokens)  # Mamba multiplies its input by the mask, so it gets no more.
        self._mask = torch.cat([self._mask, new], 1) if self._attends else new
        return self._forward(tokens, keep=tokens.shape[1])

    def _forward(self, tokens: Tensor, keep: int) -> Any:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions}
        cached = {"use_cache": True, _CACHE: self._cache}
        output = self._model(**inputs, **cached, output_router_logits=False, logits_to_keep=keep)
        self._cache = output[_CACHE]
        return output.logits[:, -keep:]


class Sampler:
    """Answers prompts, and scores the answers by the user's reward function."""

    def __init__(self, config: Config, model: Any) -> None:
        self._model, self._rl, self._tokenizer = model, config.rl, models.build_tokenizer(config)
        self._reward = load_function("rl.reward", str(config.rl.reward))
        self._stop = models.stop_ids(model.generation_config.eos_token_id, self._tokenizer)

    def groups(self, prompts: Sequence[Prompt], *, greedy: bool = False) -> list[Group]:
        count, temperature = (1, 0) if greedy else (self._rl.group_size, self._rl.temperature)
        rows = [prompt.tokens for prompt in prompts]
        groups = sample(self._model, rows, count, self._rl.answer_tokens, temperature, self._stop)
        pairs = zip(prompts, groups, strict=True)
        return [(tokens, [self._scored(a, row) for a in group]) for (tokens, row), group in pairs]

    def _scored(self, answer: Answer, row: dict[str, Any]) -> Answer:
        text = self._tokenizer.decode([token for token in answer.tokens if token not in self._stop])
        name, case = f"rl.reward={self._rl.reward}", f"for the answer {text!r:.80} to {row!r:.160}"
        try:
            reward = self._reward(text, dict(row))
        except (Exception, SystemExit) as error:
            raise DiLoCoError(f"{name} raised {describe(error):.200}, {case}") from error
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(reward):
                return answer._replace(reward=float(reward))
        raise DiLoCoError(f"{name} returned {reward!r:.40}, which is not a finite number, {case}")


class Policy:
    """A copy of the model that follows the store."""

    def __init__(self, job: Job) -> None:
        if (device := models.pick_device(config := job.config, job.slot)).type == "cuda":
            torch.cuda.set_device(device)
        dtype = torch.bfloat16 if models.uses_bf16(config, device) else torch.float32
        self._model = models.load_model(config.model, dtype, text_only=config.text_only).to(device)
        self._sampler, self._names = Sampler(config, self._model.eval()), set[str]()
        # The follower patches its own copy, because the model may have another dtype.
        self._follower = Follower(str(job.store), self._load, key=job.key or NO_KEY)

    def roll_out(self, publication: int, prompts: Sequence[Prompt], seed: int) -> list[Group]:
        """The arguments determine the samples, so any worker can repeat a lost request."""
        if (held := self._follower.publication) is None or held.number != publication:
            self._follower.update(to=publication)
        torch.manual_seed(seed)
        return self._sampler.groups(prompts)

    def _load(self, changes: list[Any]) -> None:
        # A snapshot names every tensor, and a stopped run's store may have the names of release 1.
        self._names = max({name for name, *_ in changes}, self._names, key=len)
        view = SavedView(self._model, self._names)
        for name, tensor, _ in changes:
            view.tensors[name].copy_(tensor)
        view.write_back()


def _serve(job: Job, island: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A stopping island may still need rollouts.
    policy = None
    while request := island.recv():
        try:
            policy = policy or Policy(job)
            island.send(policy.roll_out(*request))
        except Exception as error:
            logging.exception("the rollout failed")  # Unlike a print, it survives a full disk.
            island.send(DiLoCoError(f"{describe(error)} (in a rollout worker)"))


class Worker:
    """A `Policy` in a process of its own, which is replaced if it dies or freezes."""

    def __init__(self, job: Job) -> None:
        self._job, self._lock, self._closed = job, threading.Lock(), False
        self._process, self._pipe = start_process(_SPAWN, _serve, job)

    def roll_out(self, *request: Any) -> list[Group]:
        seconds = self._job.config.rl.timeout
        for tries_left in reversed(range(_TRIES)):
            # Use a timer, not `poll`: a frozen worker can also block `send`, or stop in mid-reply.
            watchdog, start = threading.Timer(seconds, self._process.kill), time.monotonic()
            watchdog.start()
            try:
                self._pipe.send(request)
                if isinstance(reply := self._pipe.recv(), list):
                    return reply
                raise reply
            except (EOFError, OSError):
                late = time.monotonic() - start >= seconds
            finally:
                watchdog.cancel()
            with self._lock:
                self._process.kill()
                self._process.join()
                silence = f"gave no answer within rl.timeout={seconds:g} s"
                cause = silence if late else cause_of_death(self._process.exitcode)
                if self._closed or not tries_left:
                    break
                logger.warning("a rollout worker %s; starting another", cause)
                self._process, self._pipe = start_process(_SPAWN, _serve, self._job)
        raise DiLoCoError(f"{_TRIES} rollout workers in a row were lost; the last {cause}")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._process.kill()
            self._process.join()


@dataclass
class Grpo:
    """A step of round r trains on samples of round r - `rl.staleness`, whichever side is faster.

    A later round, up to r, is used only if the store lacks that one.
    """

    job: Job
    sites: SiteData
    model: Any
    diloco: SparseDiLoCo
    publisher: Publisher
    run_logger: RunLogger
    stop_requested: Callable[[], bool]

    @contextmanager
    def running(self) -> Iterator["Grpo"]:
        """Start the workers, and take the store back to a local run's checkpoint."""
        job, self._rl, self._first_round = self.job, self.job.config.rl, self.diloco.round
        self._sampler = Sampler(job.config, self.model)
        self._store = Store(str(job.store), job.key, None)
        self._requested: dict[tuple[int, int], list[Future[Rollout | None]]] = {}  # By step, round.
        count, self._idle, self._closed = self._rl.workers, SimpleQueue[Worker](), threading.Event()
        first = len(job.config.local_islands) + job.slot * count  # GPUs that follow the islands'.
        theirs = replace(job, corpus=Corpus([], []), threads=max(job.threads // count, 1))
        with ThreadPoolExecutor(count) as self._threads, ExitStack() as stack:
            for slot in range(first, first + count):
                self._idle.put(stack.enter_context(closing(Worker(replace(theirs, slot=slot)))))
            stack.callback(self._closed.set)
            stack.callback(self._threads.shutdown, wait=False, cancel_futures=True)
            # A site that is behind does not publish: that would rewind other sites' workers.
            if job.config.site.island is None and self._newest() > self._first_round:
                self._publish()
            yield self
            self._count_patches()

    def backward(self, step: int) -> tuple[int, dict[str, float]]:
        now, rl = self.diloco.round, self._rl
        self._request_ahead(step, now)
        rollouts = self._await(self._requested[step, now], now)
        self._count_patches()
        if not rollouts:
            logger.warning("step %d is skipped: the store no longer has round %d", step, now)
            return 0, {}
        groups = [group for _, some in rollouts for group in some]
        answers = [answer for _, some in groups for answer in some]
        tokens = sum(len(answer.tokens) for answer in answers)
        teaching = [group for group in groups if len({answer.reward for answer in group[1]}) > 1]
        self.model.eval()  # Dropout would make the policy differ from the one that sampled.
        for part in batched(teaching, rl.train_prompts):
            with models.precision(self.job.config, self.model.device):
                loss = grpo_loss(self.model, part, temperature=rl.temperature, clip=rl.clip)
            (loss / tokens).backward()
        reward, share = fmean(answer.reward for answer in answers), len(teaching) / len(groups)
        staleness = max(now - round for round, _ in rollouts) / self.job.config.fragments
        return tokens, {"train_reward": reward, "teaching_groups": share, "staleness": staleness}

    def evaluate(self) -> float:
        """The mean reward of greedy answers to the held-out prompts."""
        parts = batched(self.job.corpus.held_out, self._rl.rollout_prompts)
        groups = (group for part in parts for group in self._sampler.groups(part, greedy=True))
        return fmean(answer.reward for _, (answer,) in groups)

    def _request_ahead(self, step: int, now: int) -> None:
        """Request samples for every step whose weights exist by now, and drop earlier requests."""
        job, period, lag = self.job, self.job.period, self._rl.staleness * self.job.config.fragments
        train, earlier, self._requested = job.corpus.train, self._requested, {}
        for ahead in range(step, (step // period + lag + 1) * period):
            if (round := now + ahead // period - step // period) >= job.config.last_round:
                break
            rounds, prompts = range(max(round - lag, 0), round + 1), []
            for share, at in self.sites.batches_at(ahead):
                indices = share.indices(len(train), at, job.config.data.batch_size, job.config.seed)
                prompts += [train[index] for index in indices]
            self._requested[ahead, round] = earlier.pop((ahead, round), []) or [
                self._threads.submit(self._roll_out, rounds, part, job.seed(f"{ahead}/{index}"))
                for index, part in enumerate(batched(prompts, self._rl.rollout_prompts))
            ]
        for future in (future for futures in earlier.values() for future in futures):
            future.cancel()

    def _roll_out(self, rounds: range, prompts: Sequence[Prompt], seed: int) -> Rollout | None:
        found = first_of(self._store, rounds, self._rl.timeout, self._closed.is_set)
        worker = self._idle.get()
        try:
            return found and (found.step, worker.roll_out(found.number, prompts, seed))
        finally:
            self._idle.put(worker)

    def _await(self, futures: list[Future[Rollout | None]], now: int) -> list[Rollout]:
        overdue = time.monotonic() + (now > self._first_round) * self._rl.timeout / 4
        for future in futures:
            while not wait([future], timeout=1).done:
                if self.stop_requested():  # The step is taken again after a resume.
                    raise WaitTimeoutError("stopped while waiting for samples")
                # The leader has died with uploads waiting, or an island has rewound the store.
                if time.monotonic() > overdue and self._newest() < now:
                    self._publish()
        return [rollout for future in futures if (rollout := future.result())]

    def _newest(self) -> int:
        return max((manifest.step for manifest in lineage(self._store)), default=-1)

    def _publish(self) -> None:
        with self.diloco.shared_weights():
            self.publisher.publish(self.model, self.diloco.round)
        self.publisher.flush()

    def _count_patches(self) -> None:
        dense = 2 * sum(parameter.numel() for parameter in self.model.parameters())
        for manifest in lineage(self._store):
            if manifest.step <= self.diloco.round:
                self.run_logger.on_publication(Published.of(manifest, dense))


def lineage(store: Store) -> list[Manifest]:
    """The manifests by rising round, without those that a resumed trainer has superseded."""
    found: list[Manifest] = []
    for manifest in reversed(store.manifests().values()):
        if isinstance(manifest, Manifest) and (not found or manifest.step < found[-1].step):
            found.append(manifest)
    return found[::-1]


def first_of(store: Store, rounds: range, seconds: float, give_up: Callable[[], bool]) -> Any:
    """Wait for the manifest of the earliest of the rounds. None if the store is past them all."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (later := [each for each in lineage(store) if each.step >= rounds.start]):
        if give_up() or time.monotonic() > deadline:
            late = f"round {rounds.start} was not published within rl.timeout={seconds:g} s"
            raise WaitTimeoutError(f"{late}; all islands must publish to {store.name}")
        time.sleep(pause := min(pause * 1.2, 1))
    return later[0] if later[0].step in rounds else None
