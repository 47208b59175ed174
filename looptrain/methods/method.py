"""The interface between the loop and a training method. It is public as `looptrain.Method`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveFloat
from torch import Tensor

from looptrain.batching.collators import Batch, collate_groups
from looptrain.batching.plan import Group, Step, ungrouped
from looptrain.config.fields import Count
from looptrain.config.schema import Config, MethodConfig
from looptrain.data.example import Example
from looptrain.data.prepare import PreparedData
from looptrain.methods.context import Context, Rows
from looptrain.methods.loss import GroupMetrics, Loss, mean
from looptrain.methods.metric import LOSS, Metric
from looptrain.methods.reference import Reference
from looptrain.model.policy import Policy
from looptrain.rollouts.sampled import with_sampled_answers
from looptrain.rollouts.sampling import Seed
from looptrain.runtime.processes import Processes


class Method:
    """Defines the loss, for training and evaluation. A subclass needs only `loss`.

    The hooks are listed in the order in which they run. Every rank runs them, and under FSDP all ranks
    must call the policy equally often.
    """

    class Settings(MethodConfig):
        """The keys of `[method]`. A subclass adds its own as Pydantic fields."""

        is_supervised: ClassVar[bool] = False

        def check(self, config: Config) -> None:
            trains_prompts = any(source.train_on == "all" for source in config.data.all_sources())
            unfit = {
                # With dropout, the policy would differ from its reference and from its own samples.
                "lora.dropout": config.lora and config.lora.dropout and not self.is_supervised,
                "train.router_loss_weight": config.train.router_loss_weight,
                'data.train_on = "all"': trains_prompts and not self.row_kind.startswith("answers"),
            }
            for setting, is_set in unfit.items():
                if is_set:
                    raise ValueError(f"{setting} does not go with the method {self.name}: remove it")

    metric: Metric | None = None  # judged beside the loss in a verdict
    loss_metric: Metric = LOSS
    uses_reference = False  # whether `reference` is computed before step 1

    # looptrain sets these.
    settings: Any  # an instance of `Settings`
    reference: Reference  # `reference[example]` is its log-probability under the starting weights
    code_digests: dict[str, str]  # a hash of each user's function in the loss, so that an edit is noticed
    context: Context  # available from `begin` on

    @property
    def temperature(self) -> float:
        """What the policy's logits are divided by."""
        return 1.0

    @property
    def best_metric(self) -> Metric:
        """The metric that picks the best checkpoint."""
        return self.metric if self.metric and self.metric.replaces_loss else self.loss_metric

    def tool_schemas(self) -> list[dict[str, Any]] | None:
        """The tools that every prompt is to list, if the method plays episodes. It runs before `setup`."""
        return None

    def setup(self, config: Config, data: PreparedData) -> None:
        """Runs once the data is read, and before any weights are loaded. `inspect` runs it too."""

    def refuse_unusable_rows(self) -> None:
        """Raise InputError for rows that the method cannot learn from. A resumed run skips this."""

    def load_models(self, processes: Processes) -> None:
        """Load any further model. This comes before the memory trials, so that they allow for it."""

    def trial_loss(self, policy: Policy, batch: Batch) -> Tensor:
        """A loss on made-up examples, for measuring memory and speed. It runs before `begin`."""
        rows = ungrouped(replace(example, continues=False) for example in batch.examples)
        step = self.prepare(Step(rows, denominator=1), policy)
        return self.loss(policy, collate_groups(step.groups, policy.packing)).total

    def reference_groups(self, rows: Rows) -> list[Group]:
        """The examples that `reference` must know for these rows."""
        return [rows.split.examples(index) for index in rows.indices]

    def begin(self, policy: Policy) -> None:
        """Runs at every start, also of a resumed run, while the policy has the run's starting weights."""

    def prepare(self, step: Step, policy: Policy) -> Step:
        """Group the step's examples, set its denominator, and attach any numbers that `loss` needs.

        It runs once a step, without gradients. All ranks must return the same step.
        """
        # Dividing by the whole step's targets makes every token count the same, whatever its micro-batch.
        return replace(step, denominator=step.total_weight)

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        """The loss of one micro-batch. It is called again if memory runs out or fp16 overflows."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, policy, batch)")

    def evaluate(self, step: Step, policy: Policy) -> list[GroupMetrics] | None:
        """The metrics of eval rows, on every rank. Return None to have `prepare` and `loss` compute them."""
        return None

    def derived_metrics(self, means: Mapping[str, float | None]) -> dict[str, float | None]:
        """Further metrics that follow from the means of the others. A mean that is not finite is None."""
        return {}

    def chosen_drop(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> float | None:
        """How far the good answers' log-probability per token fell between two evaluations, if it is known.

        A preference loss can fall while the model collapses, and this shows it.
        """
        return None

    def describe_row(self, example: Example) -> dict[str, Any]:
        """What `inspect` should show of a row, besides its tokens."""
        return {}

    def attach(self, policy: Policy, context: Context) -> None:
        """Use this policy from now on. Call it after the probes, which compare at a temperature of 1."""
        self.context, policy.temperature = context, self.temperature


class SamplingMethod(Method):
    """A method that trains on answers which the policy samples itself."""

    class Settings(Method.Settings):
        temperature: PositiveFloat = 1.0
        """Divides the logits, in sampling and in the loss."""
        max_new_tokens: Count = 512
        """The longest sampled answer. For an agent: all answers and results of an episode."""

        @property
        def sampled_tokens(self) -> int:
            return self.max_new_tokens

    @property
    def temperature(self) -> float:
        return float(self.settings.temperature)

    def sample(self, examples: Sequence[Example], seeds: Sequence[Seed] | None) -> list[Example]:
        """Add a sampled answer to each prompt, or a greedy one without `seeds`. Call it on every rank."""
        sampler, limit = self.context.sampler, self.settings.max_new_tokens
        return with_sampled_answers(sampler, examples, limit, self.temperature, seeds)


def logged_means(
    prefix: str, groups: Sequence[GroupMetrics], method: Method, sources: Sequence[str]
) -> dict[str, float | None]:
    """Every metric under its logged name, such as `train/loss`. A mixture also gets each source's loss."""
    names = dict.fromkeys(name for group in groups for name in group.sums) or ["loss"]
    means = {name: mean(groups, name) for name in names}
    means |= method.derived_metrics(means)
    if len(sources) > 1:
        main = "loss" if "loss" in means else method.best_metric.name
        for index in sorted({group.source for group in groups}):
            means[f"{main}/{sources[index]}"] = mean([each for each in groups if each.source == index], main)
    return {f"{prefix}/{name}": value for name, value in means.items()}
