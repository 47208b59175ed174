"""GRPO: sample several answers to each prompt, and make the better ones of that group likelier.

Each batch of samples gets one update. The policy is then still the one that sampled, so PPO's ratio is 1 and
its clipping does nothing. What remains is a cross-entropy in which each answer has its advantage as a weight.
"""

from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import Batch, to_device
from looptrain.batching.plan import Step, by_rows, ungrouped
from looptrain.data.example import Example
from looptrain.methods.context import Context, Rewarded
from looptrain.methods.method import GroupMetrics, Loss, Method
from looptrain.model.policy import Policy
from looptrain.rollouts.episodes import with_own_answers
from looptrain.runtime.memory import free_bytes
from looptrain.runtime.weights import copies_of, overwrite, restoring

REWARD = "reward"
_SHARE_FOR_START = 1 / 8  # of the free memory; an adapter with whole embeddings or on experts may need more


class Grpo(Method):
    figure = REWARD

    def __init__(self, context: Context) -> None:
        self._context, self._settings = context, context.config.method
        self._size, self._beta = self._settings.group_size or 1, self._settings.beta or 0.0
        self._start: list[Tensor] = []  # the trained weights as the run began, for the KL term
        self._is_on_device = False  # where those are kept

    def begin(self, policy: Policy) -> None:
        if self._beta:
            self._context.load_start()
            weights = _trained(policy)
            fits = sum(weight.nbytes for weight in weights) <= _SHARE_FOR_START * free_bytes(policy.device)
            self._is_on_device = self._context.config.lora is not None and fits
            self._start = copies_of(weights, self._is_on_device)

    def prepare(self, step: Step, policy: Policy) -> Step:
        rows, seed = by_rows(step.examples), self._context.config.train.seed
        seeds = [(seed, step.number, row, copy) for row in range(len(rows)) for copy in range(self._size)]
        samples = with_own_answers(self._context, [rows[row][-1] for _, _, row, _ in seeds], seeds)
        rewarded = self._context.reward(samples, step)
        rewards = np.ma.masked_invalid(np.array(rewarded.totals, float).reshape(len(rows), self._size))
        are_equal = np.ma.filled(rewards.max(1) == rewards.min(1), True)
        weights = (np.ma.filled(self._weights(rewards), 0) * ~are_equal[:, None]).ravel().tolist()
        # An answer without weight has no gradient, unless there is a KL term.
        trained = [
            replace(sample, extras={**sample.extras, "weight": weight})
            for sample, weight in zip(samples, weights, strict=True)
            if weight or self._beta
        ]
        metrics = _described(samples, rewarded) | {"equal_groups": float(are_equal.mean())}
        counted = compress(samples, weights) if self._settings.weighting == "rejection" else samples
        tokens = max(sum(each.targets for each in counted), 1)
        trained = self._with_reference(trained, policy) if self._beta else trained
        idle = self._why_idle(samples, rewarded) if are_equal.all() else None
        return replace(step, groups=ungrouped(trained), denominator=tokens, metrics=metrics, idle=idle)

    def _weights(self, rewards: np.ma.MaskedArray) -> Any:
        """For [prompts, answers], masked where None. A group's mean stands in for a value model."""
        if self._settings.weighting == "rejection":
            return (rewards == rewards.max(1, keepdims=True)).astype(float)
        deviation = rewards.std(1, ddof=1, keepdims=True)
        return (rewards - rewards.mean(1, keepdims=True)) / (deviation + 1e-4)

    def _why_idle(self, samples: list[Example], rewarded: Rewarded) -> str:
        """The likeliest cause of a step in which no group's rewards differ, and its remedy."""
        cut, limit = np.mean([not each.extras["stopped"] for each in samples]), self._settings.max_new_tokens
        judged = [total for total in rewarded.totals if total is not None]
        if len(judged) <= len(samples) / 2:
            cause = "the rewards were None for at least half of the answers. Return a number for a wrong one"
        elif cut >= 0.5:
            cause = (
                f"{cut:.0%} of the answers were cut at {limit:,} tokens. Raise method.max_new_tokens, or if "
                "the model never stops, start from an instruct model or a supervised run"
            )
        elif len({each.input_ids.tobytes() for each in samples}) <= len(samples) / self._size:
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

        weights, metrics = to_device(of_targets("weight"), policy.device), {}
        if self._beta:
            log_probs = policy.log_probs(batch)
            ratios = (log_probs - to_device(of_targets("reference"), policy.device)).detach()
            # The gradient of the KL divergence is that of a reward of minus the log-ratio at each token.
            total, log_probs = ((self._beta * ratios - weights) * log_probs).sum(), log_probs.detach()
            metrics["kl"] = (-ratios).expm1() + ratios
        else:
            total, losses, _ = policy.cross_entropy(batch, of_targets("weight"))
            log_probs = -losses
        # What is logged is PPO's objective, as elsewhere. Its gradient is the same, and its value is near 0.
        objective = -weights * log_probs if self._settings.weighting == "rejection" else -weights
        metrics["loss"] = objective + self._beta * metrics.get("kl", 0)
        metrics["sampler_gap"] = (log_probs - to_device(of_targets("sampler"), policy.device)).abs()
        sums = {name: batch.sum_by_example(values) for name, values in metrics.items()}
        return Loss(total, sums, counts=[each.targets for each in batch.examples])

    def evaluate(self, step: Step, policy: Policy) -> list[GroupMetrics]:
        """The reward of each row's greedy answer. The loss is minus that, so that the lowest is the best."""
        samples = with_own_answers(self._context, [row[-1] for row in by_rows(step.examples)], None)
        rewarded, decode = self._context.reward(samples, step), self._context.data.tokenizer.decode
        # An answer that no reward judges must not look better than one that was judged.
        measured, lowest = [], min([0.0, *filter(None, rewarded.totals)])
        for at, (sample, judged) in enumerate(zip(samples, rewarded.totals, strict=True)):
            total = lowest if judged is None else judged
            sums = {"loss": -total, REWARD: total}
            sums |= {
                f"rewards/{name}": value
                for name, own in rewarded.parts.items()
                if (value := own[at]) is not None
            }
            prompt, answer = np.split(sample.input_ids, [sample.prompt_length])
            shown = {
                "prompt": decode(prompt.tolist()),
                "reference": rewarded.references[at] or "",
                "answer": decode(answer[: len(answer) - sample.extras["stopped"]].tolist()),
                "cut": not sample.extras["stopped"],
                REWARD: total,
            }
            measured.append(GroupMetrics(sample.source, sample.row, 1, sums, shown))
        return measured

    def _with_reference(self, samples: list[Example], policy: Policy) -> list[Example]:
        """The starting weights are swapped in for one pass, so that the device holds no second model."""
        with restoring(weights := _trained(policy), self._is_on_device):
            overwrite(weights, self._start)
            references = self._context.log_probs(policy, ungrouped(samples))
        pairs = zip(samples, references, strict=True)
        return [replace(each, extras={**each.extras, "reference": own}) for each, own in pairs]


def _trained(policy: Policy) -> list[Tensor]:
    return [weight for weight in policy.parameters() if weight.requires_grad]


def _described(samples: list[Example], rewarded: Rewarded) -> dict[str, float | None]:
    parts = {
        name: [value for value in values if value is not None] for name, values in rewarded.parts.items()
    }
    totals = [total for total in rewarded.totals if total is not None]
    return {
        REWARD: float(np.mean(totals)) if totals else None,
        "reward_std": float(np.std(totals, ddof=1)) if len(totals) > 1 else None,
        **{f"rewards/{name}": float(np.mean(values)) if values else None for name, values in parts.items()},
        "answer_tokens": float(np.mean([each.targets for each in samples])),
        "answers_cut": float(np.mean([not each.extras["stopped"] for each in samples])),
        **{f"rewards/{name}": value for name, value in rewarded.metrics.items() if name not in parts},
    }
