"""GRPO's loss: an answer is pushed up or down by how it did against others to the same prompt."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from diloco_sparse.training.rl.policy import Answer, Tokens, log_probs


class Sample(NamedTuple):
    answer: Answer
    reward: float


class Group(NamedTuple):
    """Answers to one prompt."""

    prompt: Tokens
    samples: list[Sample]

    @property
    def teaches(self) -> bool:
        """If all rewards are equal, every advantage is zero and so is the gradient."""
        return len({sample.reward for sample in self.samples}) > 1

    def advantages(self) -> list[tuple[Answer, float]]:
        """Equal samples are merged, with the sum of their advantages."""
        rewards = [sample.reward for sample in self.samples]
        mean, spread = fmean(rewards), pstdev(rewards)
        return [
            (answer, count * (reward - mean) / spread)
            for (answer, reward), count in Counter(self.samples).items()
        ]


def grpo_loss(
    model: PreTrainedModel, groups: Sequence[Group], *, temperature: float, clip: float
) -> Tensor:
    """The clipped surrogate, summed over the tokens of groups that teach.

    The ratio is to the sampler's own probabilities. So it corrects both for weights that are some
    rounds old and for their rounding to BF16, and the clip drops what has drifted too far.
    """
    merged = [group.advantages() for group in groups]
    answers = [[answer.tokens for answer, _ in pairs] for pairs in merged]
    now = log_probs(model, [group.prompt for group in groups], answers, temperature)
    then, advantage = now.new_tensor(
        [(old, gain) for pairs in merged for answer, gain in pairs for old in answer.log_probs]
    ).T
    ratio = (now - then).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).sum()
