"""Answers prompts, and has the user's function score the answers."""

import math
from collections.abc import Sequence

from transformers import PreTrainedModel

from diloco_sparse.training.config.errors import RolloutError, with_type
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.model import build_tokenizer, stop_tokens
from diloco_sparse.training.inputs.prompts import Prompt
from diloco_sparse.training.inputs.user_code import load_function
from diloco_sparse.training.rl.grpo import Group, Sample
from diloco_sparse.training.rl.policy import Answer, sample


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
        try:
            if math.isfinite(reward):
                return float(reward)
        except (TypeError, ValueError, OverflowError):
            pass
        raise bad_reward(f"returned {reward!r:.40}, which is not a finite number")
