"""GRPO, in which an answer's advantage is relative to other answers to the same prompt."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean, pstdev
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from diloco_sparse.training.config.errors import RolloutError, with_type
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.model import build_tokenizer, router_weight, stop_tokens
from diloco_sparse.training.inputs.prompts import Prompt
from diloco_sparse.training.inputs.user_code import load_function
from diloco_sparse.training.rl.policy import Answer, Tokens, log_probs, router_loss, sample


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
