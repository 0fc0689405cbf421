"""GRPO, in which an answer's advantage is relative to other answers to the same prompt."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from diloco_recipes.corpus import Prompt
from diloco_recipes.errors import RolloutError, with_type
from diloco_recipes.model import balancing_loss, build_tokenizer, router_weight, stop_tokens
from diloco_recipes.schema import Config
from diloco_recipes.sources import load_function

# Both read each prompt once if they can, and share its keys and values among all its answers.
Tokens = Sequence[int]

# transformers renamed the cache's keyword, and a model silently ignores one that it does not know.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class Answer(NamedTuple):
    tokens: tuple[int, ...]
    log_probs: tuple[float, ...]
    """The log-probability of each token under the weights that sampled it."""


@torch.no_grad()
def sample(
    model: PreTrainedModel,
    prompts: Sequence[Tokens],
    *,
    count: int,
    max_tokens: int,
    temperature: float,
    stop: Tokens,
) -> list[list[Answer]]:
    """Sample `count` answers to each prompt. Temperature 0 is greedy decoding.

    This avoids `generate`, because the top-k and penalties of a model's generation config would
    make the sampler differ from the policy that is trained.
    """
    decoder = _Decoder(model, prompts, [count] * len(prompts))
    stops = torch.tensor(stop, dtype=torch.long, device=model.device)
    tokens, scores = _draw(decoder.first, temperature, count)
    while tokens.shape[1] < max_tokens and not torch.isin(tokens, stops).any(1).all():
        token, score = _draw(decoder.read(tokens[:, -1:]), temperature, 1)
        tokens, scores = torch.cat([tokens, token], 1), torch.cat([scores, score], 1)

    answers = []
    for row, logs in zip(tokens.tolist(), scores.tolist(), strict=True):
        end = next((at + 1 for at, token_id in enumerate(row) if token_id in stop), None)
        answers.append(Answer(tuple(row[:end]), tuple(logs[:end])))
    return [answers[start : start + count] for start in range(0, len(answers), count)]


def log_probs(
    model: PreTrainedModel,
    prompts: Sequence[Tokens],
    answers: Sequence[Sequence[Tokens]],
    temperature: float,
) -> Tensor:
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
    scores = (logits[tokens >= 0].float() / temperature).log_softmax(-1)
    return scores.gather(1, tokens[tokens >= 0][:, None])[:, 0]


def router_loss(model: PreTrainedModel, sequences: Sequence[Tokens]) -> Tensor | float:
    """A mixture's balancing loss. transformers computes it only over a pass without a cache."""
    mask = (tokens := _padded(model, sequences, "right")).ge(0).long()
    options = {"output_router_logits": True, "use_cache": False, "logits_to_keep": 1}
    return balancing_loss(model, model(tokens.clamp(min=0), attention_mask=mask, **options), mask)


def _padded(model: PreTrainedModel, sequences: Sequence[Tokens], side: str) -> Tensor:
    rows = [torch.tensor(sequence, device=model.device) for sequence in sequences]
    return pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)


def _draw(logits: Tensor, temperature: float, count: int) -> tuple[Tensor, Tensor]:
    """Draw `count` tokens for each row of logits. Returns them and their log-probabilities."""
    scores = (logits[:, 0].float() / (temperature or 1)).log_softmax(-1)
    if temperature:
        tokens = torch.multinomial(scores.exp(), count, replacement=True)
    else:
        tokens = scores.argmax(-1, keepdim=True).expand(-1, count)
    return tokens.reshape(-1, 1), scores.gather(1, tokens).reshape(-1, 1)


class _Decoder:
    """Prefills the KV cache with the prompts, then continues prompt i in `counts[i]` rows."""

    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[Tokens], counts: list[int], keep: int = 1
    ) -> None:
        tokens = _padded(model, prompts, "left")
        self._model, self._mask, self._branched = model, (tokens >= 0).long(), False
        self._cache: Any = None
        self.prompt_of_row = torch.repeat_interleave(torch.tensor(counts, device=model.device))
        self.first = self._forward(tokens.clamp(min=0), keep)
        """The logits that follow the last `keep` tokens of each prompt."""
        kinds = set(map(type, getattr(self._cache, "layers", [None])))
        self.is_recurrent = not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        self._attends = any(issubclass(kind, DynamicLayer) for kind in kinds)

    def read(self, tokens: Tensor) -> Tensor:
        """Append these tokens, and return the logits that follow each."""
        if not self._branched:  # Copy the cache lazily: one-token answers never need that.
            self._cache.reorder_cache(self.prompt_of_row)
            self._mask, self._branched = self._mask[self.prompt_of_row], True
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)], 1)
        if not self._attends:  # Mamba multiplies its input by the mask, whatever their lengths.
            self._mask = torch.ones_like(tokens)
        return self._forward(tokens, keep=tokens.shape[1])

    def _forward(self, tokens: Tensor, keep: int) -> Tensor:
        output = self._model(
            input_ids=tokens,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
            use_cache=True,
            output_router_logits=False,
            logits_to_keep=keep,
            **{_CACHE: self._cache},
        )
        self._cache = output[_CACHE]
        logits: Tensor = output.logits[:, -keep:]
        return logits


class Sample(NamedTuple):
    answer: Answer
    reward: float


class Group(NamedTuple):
    """Answers to one prompt."""

    prompt: Tokens
    samples: list[Sample]

    @property
    def has_advantage(self) -> bool:
        """Whether the rewards differ. If they do not, every advantage and the gradient are zero."""
        return len({sample.reward for sample in self.samples}) > 1

    def advantages(self) -> list[tuple[Answer, float]]:
        """Each distinct answer with its standardised reward, times how often it was sampled."""
        rewards = [sample.reward for sample in self.samples]
        mean, std = fmean(rewards), pstdev(rewards)
        return [
            (answer, count * (reward - mean) / std)
            for (answer, reward), count in Counter(self.samples).items()
        ]


def grpo_loss(
    model: PreTrainedModel, groups: Sequence[Group], *, temperature: float, clip: float
) -> Tensor:
    """The clipped surrogate loss and any router loss, summed over tokens. Groups need advantages.

    The ratio is to the sampler's own probabilities. So it corrects both for weights that are some
    rounds old and for their rounding to BF16, and the clip drops what has drifted too far.
    """
    merged = [group.advantages() for group in groups]
    answers = [[answer.tokens for answer, _ in pairs] for pairs in merged]
    current = log_probs(model, [group.prompt for group in groups], answers, temperature)
    sampled, advantage = current.new_tensor(
        [(old, a) for pairs in merged for answer, a in pairs for old in answer.log_probs]
    ).T
    ratio = (current - sampled).exp()
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).sum()
    if weight := router_weight(model):
        pairs = [(group.prompt, each.answer.tokens) for group in groups for each in group.samples]
        tokens = sum(len(answer) for _, answer in pairs)
        loss = loss + weight * tokens * router_loss(model, [[*p, *answer] for p, answer in pairs])
    return loss


class Sampler:
    def __init__(self, config: Config, model: PreTrainedModel) -> None:
        self._model, self._settings = model, config.rl
        self._tokenizer = build_tokenizer(config)
        self._reward = load_function("rl.reward", str(config.rl.reward))
        self._stop = stop_tokens(model.generation_config.eos_token_id, self._tokenizer)

    def groups(self, prompts: Sequence[Prompt], *, greedy: bool = False) -> list[Group]:
        settings = self._settings
        groups = sample(
            self._model,
            [prompt.tokens for prompt in prompts],
            count=1 if greedy else settings.group_size,
            max_tokens=settings.answer_tokens,
            temperature=0 if greedy else settings.temperature,
            stop=self._stop,
        )
        return [
            Group(prompt.tokens, [Sample(answer, self._score(prompt, answer)) for answer in group])
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    def _score(self, prompt: Prompt, answer: Answer) -> float:
        text = self._tokenizer.decode([t for t in answer.tokens if t not in self._stop])

        def bad_reward(what: str) -> RolloutError:
            case = f"the answer {text!r:.80} to {prompt.row!r:.160}"
            return RolloutError(f"rl.reward={self._settings.reward} {what}, for {case}")

        try:
            reward = self._reward(text, dict(prompt.row))
        except (Exception, SystemExit) as error:
            raise bad_reward(f"raised {with_type(error):.200}") from error
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(reward):
                return float(reward)
        raise bad_reward(f"returned {reward!r:.40}, which is not a finite number")
