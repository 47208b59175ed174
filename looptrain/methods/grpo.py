"""GRPO: sample several answers to each prompt, and make the better ones of that group likelier.

Each batch of samples gets one update. The policy is then still the one that sampled, so PPO's ratio is 1 and
its clipping does nothing. What remains is a cross-entropy in which each answer has its advantage as a weight.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor

from looptrain.batching.collators import Batch, to_device
from looptrain.batching.plan import Step, by_rows, ungrouped
from looptrain.config.fields import Free, MayBeCode
from looptrain.config.schema import Config, RowKind
from looptrain.data.example import Example, abridged
from looptrain.data.prepare import PreparedData
from looptrain.methods.loss import GroupMetrics, Loss
from looptrain.methods.method import SamplingMethod
from looptrain.methods.metric import Metric
from looptrain.methods.rewards import Rewarded, RewardNames, Rewards, reference_of
from looptrain.model.policy import Policy
from looptrain.runtime.memory import free_bytes
from looptrain.runtime.sharding import local_shard

REWARD = Metric("reward", replaces_loss=True)
_SHARE_FOR_START = 1 / 8  # the most of the free device memory that a copy of the starting weights may use


class Grpo(SamplingMethod):
    class Settings(SamplingMethod.Settings):
        rewards: Free[MayBeCode[RewardNames]] = []
        """Built-in rewards, or yours as `file.py:function`. Required."""
        reward_weights: Free[list[float] | None] = None
        """A weight for each reward. Unset: all 1."""
        group_size: Annotated[int, Field(ge=2, le=1024)] = 8
        """The answers that are sampled for each prompt, up to 1,024."""
        beta: NonNegativeFloat = 0.0
        """The weight of a KL term, which keeps the model near its start."""
        weighting: Literal["advantage", "rejection"] = "advantage"
        """`rejection` trains only each group's best answers."""

        learning_rate_share: ClassVar[float] = 0.1
        cost_per_token: ClassVar[float] = 2.0

        @property
        def row_kind(self) -> RowKind:
            return "prompts"

        @property
        def answers_per_row(self) -> int:
            return self.group_size

        @model_validator(mode="after")
        def _has_rewards(self) -> Self:
            if not self.rewards:
                raise ValueError('grpo needs method.rewards, as in ["final_number"] or ["mine.py:reward"]')
            if self.reward_weights and len(self.reward_weights) != len(self.rewards):
                raise ValueError("give method.reward_weights one number for each of method.rewards")
            return self

        def check(self, config: Config) -> None:
            if config.eval.scores:
                raise ValueError(
                    "grpo measures its rewards in place of eval.scores: list those in method.rewards"
                )
            super().check(config)

    metric = REWARD

    def setup(self, config: Config, data: PreparedData) -> None:
        self._rewards = Rewards(self.settings.rewards, self.settings.reward_weights, data)
        self.code_digests |= self._rewards.digests

    def refuse_unusable_rows(self) -> None:
        self._rewards.refuse_unusable()

    def trial_loss(self, policy: Policy, batch: Batch) -> Tensor:
        return policy.log_probs(batch).sum() if self.settings.beta else policy.cross_entropy(batch).total

    def begin(self, policy: Policy) -> None:
        """Copy the starting weights for the KL term: on the device if they are small, else to the host."""
        if self.settings.beta:
            weights = _trained(policy)
            fits = sum(weight.nbytes for weight in weights) <= _SHARE_FOR_START * free_bytes(policy.device)
            device = policy.device if self.context.config.lora and fits else torch.device("cpu")
            self._start = _copies(weights, device)

    def prepare(self, step: Step, policy: Policy) -> Step:
        rows, seed = by_rows(step.examples), self.context.config.train.seed
        size = self.settings.group_size
        seeds = [(seed, step.number, row, copy) for row in range(len(rows)) for copy in range(size)]
        samples = self.sample([rows[row][-1] for _, _, row, _ in seeds], seeds)
        rewarded = self._reward(samples, step)
        rewards = np.ma.masked_invalid(np.array(rewarded.totals, float).reshape(len(rows), size))
        are_equal = np.ma.filled(rewards.max(1) == rewards.min(1), True)
        advantages = (np.ma.filled(self._advantages(rewards), 0) * ~are_equal[:, None]).ravel().tolist()
        # An answer with no advantage has no gradient, unless there is a KL term.
        trained = [
            replace(sample, extras={**sample.extras, "advantage": advantage})
            for sample, advantage in zip(samples, advantages, strict=True)
            if advantage or self.settings.beta
        ]
        metrics = _described(samples, rewarded) | {"equal_groups": float(are_equal.mean())}
        counted = compress(samples, advantages) if self.settings.weighting == "rejection" else samples
        tokens = sum(each.total_weight for each in counted) or 1
        trained = self._with_reference(trained, policy) if self.settings.beta else trained
        idle = self._why_idle(samples, rewarded) if are_equal.all() else None
        return replace(step, groups=ungrouped(trained), denominator=tokens, metrics=metrics, idle=idle)

    def _advantages(self, rewards: np.ma.MaskedArray) -> Any:
        """Advantages from rewards of shape [prompts, answers], masked where None: minus the group's mean."""
        if self.settings.weighting == "rejection":
            return (rewards == rewards.max(1, keepdims=True)).astype(float)
        deviation = rewards.std(1, ddof=1, keepdims=True)
        return (rewards - rewards.mean(1, keepdims=True)) / (deviation + 1e-4)

    def _why_idle(self, samples: list[Example], rewarded: Rewarded) -> str:
        """The likeliest cause of a step in which no group's rewards differ, and its remedy."""
        cut, limit = np.mean([not each.extras["stopped"] for each in samples]), self.settings.max_new_tokens
        judged = [total for total in rewarded.totals if total is not None]
        if len(judged) <= len(samples) / 2:
            cause = "the rewards were None for at least half of the answers. Return a number for a wrong one"
        elif cut >= 0.5:
            cause = (
                f"{cut:.0%} of the answers were cut at {limit:,} tokens. Raise method.max_new_tokens, or if "
                "the model never stops, start from an instruct model or a supervised run"
            )
        elif len({each.input_ids.tobytes() for each in samples}) <= len(samples) / self.settings.group_size:
            cause = "all answers to a prompt were the same text. Raise method.temperature"
        else:
            cause = (
                f"the mean reward was {np.mean(judged):.3g}. Check the references with `looptrain inspect`. "
                "If the rows are too hard or too easy, change them, raise method.group_size, or add a reward "
                "for a partly right answer"
            )
        return f"the answers to each prompt all earned the same reward. In the last step, {cause}."

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        def of_targets(name: str) -> Tensor:
            values = [np.broadcast_to(each.extras[name], each.targets) for each in batch.examples]
            return torch.from_numpy(np.concatenate(values)).float()

        beta, metrics = self.settings.beta, {}
        advantages = to_device(of_targets("advantage"), policy.device)
        if beta:
            log_probs = policy.log_probs(batch)
            ratios = (log_probs - to_device(of_targets("reference"), policy.device)).detach()
            # The gradient of the KL divergence is that of a reward of minus the log-ratio at each token.
            factors = (beta * ratios - advantages) * to_device(batch.weights, policy.device)
            total, log_probs = (factors * log_probs).sum(), log_probs.detach()
            metrics["kl"] = (-ratios).expm1() + ratios
        else:
            total, losses, _ = policy.cross_entropy(batch, of_targets("advantage") * batch.weights)
            log_probs = -losses
        metrics["sampler_gap"] = (log_probs - to_device(of_targets("sampler"), policy.device)).abs()
        # The logged loss is PPO's objective, as in other trainers: it has the same gradient, and is near 0.
        objective = -advantages * log_probs if self.settings.weighting == "rejection" else -advantages
        return Loss.per_token(batch, objective + beta * metrics.get("kl", 0), metrics, total=total)

    def evaluate(self, step: Step, policy: Policy) -> list[GroupMetrics]:
        """The reward of each row's greedy answer."""
        samples = self.sample([row[-1] for row in by_rows(step.examples)], None)
        rewarded, decode = self._reward(samples, step), self.context.data.tokenizer.decode
        # An answer that no reward judges must not look better than one that was judged.
        measured, lowest = [], min([0.0, *filter(None, rewarded.totals)])
        for at, (sample, judged) in enumerate(zip(samples, rewarded.totals, strict=True)):
            total = lowest if judged is None else judged
            sums = {REWARD.name: total} | {
                f"rewards/{name}": value
                for name, own in rewarded.parts.items()
                if (value := own[at]) is not None
            }
            prompt, answer = np.split(sample.input_ids, [sample.first_target])
            shown = {
                "prompt": decode(abridged(prompt, sample.images)),
                "reference": rewarded.references[at] or "",
                "answer": decode(answer[: len(answer) - sample.extras["stopped"]].tolist()),
                "cut": not sample.extras["stopped"],
                REWARD.name: total,
            } | ({"images": sample.images} if sample.images else {})
            weighted = {name: sample.weight * value for name, value in sums.items()}
            measured.append(GroupMetrics(sample.source, sample.row, sample.weight, weighted, shown))
        return measured

    def describe_row(self, example: Example) -> dict[str, Any]:
        return reference_of(example, self.settings.rewards)

    def _reward(self, samples: list[Example], step: Step) -> Rewarded:
        """Call the rewards on rank 0 only, since they may be costly or random. Call it on every rank."""
        return self.context.processes.on_main(lambda: self._rewards(samples, step, self.context.total_steps))

    def _with_reference(self, samples: list[Example], policy: Policy) -> list[Example]:
        """Add the starting weights' log-probabilities, by swapping those weights in for one forward pass."""
        with _swapped_in(_trained(policy), self._start):
            references = self.context.log_probs(policy, ungrouped(samples))
        pairs = zip(samples, references, strict=True)
        return [replace(each, extras={**each.extras, "reference": own}) for each, own in pairs]


def _trained(policy: Policy) -> list[Tensor]:
    """This rank's part of each trained weight."""
    return [local_shard(weight.detach()) for weight in policy.parameters() if weight.requires_grad]


def _copies(weights: list[Tensor], device: torch.device) -> list[Tensor]:
    copies = [torch.empty_like(weight, device=device) for weight in weights]
    torch._foreach_copy_(copies, weights)
    return copies


@contextmanager
def _swapped_in(weights: list[Tensor], others: list[Tensor]) -> Iterator[None]:
    """Give the weights other values inside the block: in place, since CUDA graphs hold their addresses."""
    own, is_restored = _copies(weights, others[0].device), False
    try:
        try:
            torch._foreach_copy_(weights, others)
            yield
        finally:
            torch._foreach_copy_(weights, own)
            is_restored = True
    finally:
        if not is_restored:  # a signal interrupted the copy, and these weights are about to be saved
            torch._foreach_copy_(weights, own)


def _described(samples: list[Example], rewarded: Rewarded) -> dict[str, float | None]:
    parts = {
        name: [value for value in values if value is not None] for name, values in rewarded.parts.items()
    }
    totals = [total for total in rewarded.totals if total is not None]
    return {
        REWARD.name: float(np.mean(totals)) if totals else None,
        "reward_std": float(np.std(totals, ddof=1)) if len(totals) > 1 else None,
        **{f"rewards/{name}": float(np.mean(values)) if values else None for name, values in parts.items()},
        "answer_tokens": float(np.mean([each.targets for each in samples])),
        "answers_cut": float(np.mean([not each.extras["stopped"] for each in samples])),
        **{f"rewards/{name}": value for name, value in rewarded.metrics.items() if name not in parts},
    }
