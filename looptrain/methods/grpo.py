"""GRPO: sample several answers to each prompt, and make the better ones of that group likelier.

Each batch of samples gets one update. The policy is then still the one that sampled, so PPO's ratio is 1 and
its clipping does nothing. What remains is a cross-entropy in which each answer has its advantage as a weight.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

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
from looptrain.methods.agents import Draw, episode_metrics, have_one_task, play
from looptrain.methods.loss import GroupMetrics, Loss
from looptrain.methods.method import SamplingMethod
from looptrain.methods.metric import Metric
from looptrain.methods.rewards import (
    Judged,
    Rewarded,
    RewardNames,
    Rewards,
    joined,
    judge_of,
    place_of,
    reference_of,
)
from looptrain.model.policy import Policy
from looptrain.rollouts.agent import Agent
from looptrain.rollouts.episodes import as_lines
from looptrain.rollouts.sampling import GREEDY, Sampling, noise_key
from looptrain.rollouts.tools import AgentSettings, Toolbox
from looptrain.rollouts.turns import TurnFormat
from looptrain.runtime.memory import free_bytes
from looptrain.runtime.sharding import local_shard
from looptrain.terminal import warn

REWARD = Metric("reward", replaces_loss=True)
_SHARE_FOR_START = 1 / 8  # the most of the free device memory that a copy of the starting weights may use


class Grpo(SamplingMethod):
    class Settings(AgentSettings, SamplingMethod.Settings):
        rewards: Free[MayBeCode[RewardNames]] = []
        """Built-in rewards, or yours as `file.py:function`. Required, unless the environment has its own."""
        reward_weights: Free[list[float] | None] = None
        """A weight for each reward. Unset: all 1."""
        group_size: Annotated[int, Field(ge=2, le=1024)] = 8
        """The answers that are sampled for each prompt, up to 1,024."""
        beta: NonNegativeFloat = 0.0
        """The weight of a KL term, which keeps the model near its start."""
        weighting: Literal["advantage", "rejection"] = "advantage"
        """`rejection` trains only each group's best answers."""
        redraws: Annotated[int, Field(ge=0, le=100)] = 0
        """How often in a step the groups with equal rewards are replaced, by groups of other rows."""
        mask_truncated: bool = False
        """Leave answers that reached a limit out of the loss. Their rewards still count in their group."""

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
            if not (self.rewards or self.environment):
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

    @cached_property
    def _toolbox(self) -> Toolbox | None:
        return Toolbox(self.settings) if self.settings.is_agent else None

    def tool_schemas(self) -> list[dict[str, Any]] | None:
        return self._toolbox.schemas if self._toolbox else None

    def setup(self, config: Config, data: PreparedData) -> None:
        names, weights = self.settings.rewards, self.settings.reward_weights
        self._rewards = Rewards(names, weights, data, self._toolbox, judge_of(config))
        self.code_digests |= self._rewards.digests
        self._agent = None
        if self._toolbox:
            turns = TurnFormat(
                data.tokenizer, data.prompting.template_kwargs, config.model.added_tokens, data.processor
            )
            if self._toolbox.schemas:
                turns.refuse_unfit_template(config.model, data.prompting.stop_token_ids)
            self._agent = Agent(self._toolbox, turns)
            self.code_digests |= self._toolbox.digests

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
        rows = [row[-1] for row in by_rows(step.examples)]
        samples, rewarded = self._sample_groups(rows, step)
        groups = _in_groups(samples, rewarded, self.settings.group_size)
        # These describe the first draw alone, since a redraw favours the rows of middling difficulty.
        metrics = _described(samples, rewarded)
        metrics["equal_groups"] = float(np.mean([each.is_equal for each in groups]))
        if self._agent and step.number == 1 and not all(have_one_task(each.samples) for each in groups):
            warn(
                "the episodes of a group got different tasks, which makes learning and the verdict noisier. "
                "In `reset`, take the task from the row, or draw it with the global `random`."
            )
        if self.settings.redraws:
            metrics["redrawn_groups"] = self._redraw(groups, rows, step)
        examples = self._with_advantages(groups)
        # An answer with no advantage has no gradient, unless there is a KL term.
        teaching = [each for each in examples if each.extras["advantage"]]
        counted = teaching if self.settings.weighting == "rejection" else examples
        tokens = sum(each.total_weight for each in counted) or 1
        trained = self._with_reference(examples, policy) if self.settings.beta else teaching
        idle = None if teaching else self._why_idle(samples, rewarded, all(each.is_equal for each in groups))
        return replace(step, groups=ungrouped(trained), denominator=tokens, metrics=metrics, idle=idle)

    def _redraw(self, groups: list["_Group"], rows: list[Example], step: Step) -> int:
        """Replace the groups with equal rewards in the list. Returns how many times that was done."""
        count = 0
        for attempt in range(1, self.settings.redraws + 1):
            if not (equal := [at for at, group in enumerate(groups) if group.is_equal]):
                break
            others = [self._other_row(rows[at], (step.number, attempt, at)) for at in equal]
            drawn = _in_groups(*self._sample_groups(others, step, attempt), self.settings.group_size)
            for at, group in zip(equal, drawn, strict=True):
                groups[at] = group
            count += len(equal)
        return count

    def _with_advantages(self, groups: list["_Group"]) -> list[Example]:
        """The sequences that the loss covers. An episode may have several."""
        rewards = np.ma.masked_invalid(np.array([group.rewards for group in groups], float))
        are_equal = np.array([group.is_equal for group in groups])
        advantages = (np.ma.filled(self._advantages(rewards), 0) * ~are_equal[:, None]).ravel().tolist()
        samples = [each for group in groups for each in group.samples]
        return [
            replace(example, extras={**example.extras, "advantage": advantage})
            for sample, advantage in zip(samples, advantages, strict=True)
            if sample.extras["stopped"] or not self.settings.mask_truncated
            for example in (sample.extras["played"].examples if self._agent else [sample])
        ]

    def _sample_groups(self, rows: list[Example], step: Step, attempt: int = 0) -> Judged:
        """`group_size` samples for each row, with their rewards."""
        seed, again = (self.context.config.train.seed, step.number), (attempt,) if attempt else ()
        draws = [
            Draw(row, (*seed, at, attempt), (*seed, at, copy, *again))
            for at, row in enumerate(rows)
            for copy in range(self.settings.group_size)
        ]
        return self._sample(draws, step, is_greedy=False)

    def _sample(self, draws: list[Draw], step: Step, is_greedy: bool) -> Judged:
        """Call it on every rank."""
        if self._agent:
            sampling = GREEDY if is_greedy else Sampling(self.temperature)
            return play(self._agent, self._rewards, draws, sampling, step, self.context)
        samples = self.sample(
            [each.row for each in draws], None if is_greedy else [each.seed for each in draws]
        )
        # Only rank 0 calls the rewards, since they may be costly or random.
        return samples, self.context.processes.on_main(
            lambda: self._rewards(samples, step, self.context.total_steps)
        )

    def _other_row(self, row: Example, salts: tuple[int, ...]) -> Example:
        """A random training row of the same source."""
        split, key = self.context.data.train, noise_key((self.context.config.train.seed, *salts))
        first, end = split.starts[row.source : row.source + 2].tolist()
        return split.examples(first + key % (end - first))[-1]

    def _advantages(self, rewards: np.ma.MaskedArray) -> Any:
        """Advantages from rewards of shape [prompts, answers], masked where None: minus the group's mean."""
        if self.settings.weighting == "rejection":
            return (rewards == rewards.max(1, keepdims=True)).astype(float)
        deviation = rewards.std(1, ddof=1, keepdims=True)
        return (rewards - rewards.mean(1, keepdims=True)) / (deviation + 1e-4)

    def _why_idle(self, samples: list[Example], rewarded: Rewarded, are_equal: bool) -> str:
        """The likeliest cause of a step that has no answer to learn from, and its remedy."""
        cut, limit = np.mean([not each.extras["stopped"] for each in samples]), self.settings.max_new_tokens
        judged = [total for total in rewarded.totals if total is not None]
        if not are_equal:
            return "method.mask_truncated left every answer out. Raise the limit that they reached."
        if rewarded.metrics.get("judge_unreadable", 0) >= 0.5:
            cause = "the judge's replies could not be read. They are in judge.jsonl. Try another judge.model"
        elif len(judged) <= len(samples) / 2:
            cause = "the rewards were None for at least half of the answers. Return a number for a wrong one"
        elif self._agent and self._agent.toolbox.schemas and not _any_call_worked(samples):
            cause = (
                "no tool call worked. Check the tools. If the model does not know how to call them, start "
                "from a supervised run on a few chats that do"
            )
        elif self._agent and cut >= 0.5:
            cause = f"{cut:.0%} of the episodes were cut. Raise method.max_new_tokens or method.max_turns"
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
        config, decode = self.context.config, self.context.data.tokenizer.decode
        rows = [row[-1] for row in by_rows(step.examples)]
        draws = [Draw(row, (config.train.seed, 0, row.source, row.row), ()) for row in rows]
        # Evaluating must not need more environments at once than a step does.
        in_a_step = config.train.global_batch_size * self.settings.group_size
        size = in_a_step if self.settings.environment else len(draws)
        chunks = (draws[at : at + size] for at in range(0, len(draws), size))
        samples, rewarded = joined([self._sample(chunk, step, is_greedy=True) for chunk in chunks])
        # An answer that no reward judges must not look better than one that was judged.
        measured, lowest = [], min([0.0, *filter(None, rewarded.totals)])
        for at, (sample, judged) in enumerate(zip(samples, rewarded.totals, strict=True)):
            total = lowest if judged is None else judged
            sums = {REWARD.name: total} | {
                f"rewards/{name}": value
                for name, own in rewarded.parts.items()
                if (value := own[at]) is not None
            }
            if "judge" in self.settings.rewards:
                sums["rewards/judge_unreadable"] = float(judged is None)
                if judged is None:  # that says nothing of the answer
                    del sums[REWARD.name]
            prompt, answer = np.split(sample.input_ids, [sample.first_target])
            shown = {
                "prompt": decode(abridged(prompt, sample.images)),
                "reference": rewarded.references[at] or "",
                "answer": decode(answer[: len(answer) - sample.extras["stopped"]].tolist()),
                "cut": not sample.extras["stopped"],
                REWARD.name: total,
            } | ({"images": sample.images} if sample.images else {})
            if played := sample.extras.get("played"):
                shown |= {"answer": played.messages[-1]["content"], "episode": as_lines(played.messages)}
                shown["row"] = place_of(sample, self.context.data)
                sums |= episode_metrics([played], with_time=False)
            weighted = {name: sample.weight * value for name, value in sums.items()}
            measured.append(GroupMetrics(sample.source, sample.row, sample.weight, weighted, shown))
        return measured

    def derived_metrics(self, means: Mapping[str, float | None]) -> dict[str, float | None]:
        is_ungraded = "rewards/judge_unreadable" in means and REWARD.name not in means
        return {REWARD.name: None} if is_ungraded else {}

    def describe_row(self, example: Example) -> dict[str, Any]:
        return reference_of(example, self.settings.rewards)

    def _with_reference(self, samples: list[Example], policy: Policy) -> list[Example]:
        """Add the starting weights' log-probabilities, by swapping those weights in for one forward pass."""
        with _swapped_in(_trained(policy), self._start):
            references = self.context.log_probs(policy, ungrouped(samples))
        pairs = zip(samples, references, strict=True)
        return [replace(each, extras={**each.extras, "reference": own}) for each, own in pairs]


class _Group(NamedTuple):
    """The samples of one prompt."""

    samples: list[Example]
    rewards: list[float | None]

    @property
    def is_equal(self) -> bool:
        return len(set(self.rewards) - {None}) < 2


def _in_groups(samples: list[Example], rewarded: Rewarded, size: int) -> list[_Group]:
    return [
        _Group(samples[at : at + size], rewarded.totals[at : at + size])
        for at in range(0, len(samples), size)
    ]


def _any_call_worked(samples: list[Example]) -> bool:
    return any(each.extras["played"].calls > each.extras["played"].failures for each in samples)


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
        **(
            episode_metrics([each.extras["played"] for each in samples])
            if "played" in samples[0].extras
            else {}
        ),
    }
