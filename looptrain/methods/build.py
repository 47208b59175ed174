"""Building the method that `method.name` names: a built-in one, or a user's function, class or object."""

import copy
import inspect
import json
import pkgutil
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, ClassVar

import torch
from pydantic import create_model
from torch import Tensor

from looptrain.batching.collators import Batch
from looptrain.batching.plan import Step
from looptrain.config.fields import short_name
from looptrain.config.load import with_method_settings
from looptrain.config.schema import Config, MethodConfig
from looptrain.errors import InputError, LooptrainError
from looptrain.methods import METHODS
from looptrain.methods.context import Rows
from looptrain.methods.loss import Loss, refuse_mixing
from looptrain.methods.method import Method
from looptrain.methods.metric import Metric
from looptrain.methods.reference import Reference, ReferenceFile
from looptrain.methods.sft import perplexity
from looptrain.model.policy import Policy
from looptrain.runtime.memory import is_out_of_memory
from looptrain.user_code import UserFunction, load_for_use, shown_name

CROSS_ENTROPY = Metric("cross_entropy", "cross-entropy", higher_is_better=False, is_cross_entropy=True)
_HOOKS = ("setup", "load_models", "trial_loss", "begin", "prepare", "loss", "evaluate")


def load_method(config: Config) -> tuple[Config, Method]:
    """The method, and the config with its `[method]` table checked. This runs a user's own file."""
    name, digests = config.method.name, {}
    if name in METHODS:
        method: Method = pkgutil.resolve_name(METHODS[name])()
    else:
        code = load_for_use(name, "method.name", also=Method)
        method, digests = _explaining_errors(_users_method, code)(code), {short_name(name): code.digest}
        config = with_method_settings(config, _checked_settings(method))
        for hook in _HOOKS:
            setattr(method, hook, _explaining_errors(_checking_result(method, hook), code))
    method.settings, method.code_digests = config.method, digests
    method.reference = Reference(method.uses_reference)
    return config, method


def begin_method(
    method: Method, policy: Policy, rows: Iterable[Rows], file: ReferenceFile | None = None
) -> None:
    """Call the method's `begin` while the policy has the starting weights. `rows` are all it will see."""
    if method.uses_reference:
        method.reference.fill(policy, method.context, list(rows), method.reference_groups, file)
    method.begin(policy)


class TokenLoss(Method):
    """Supervised tuning with a user's function from each target's log-probability to its loss."""

    class Settings(Method.Settings):
        is_supervised: ClassVar[bool] = True

    metric = CROSS_ENTROPY

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        # The function's other parameters become keys of [method].
        _, *others = inspect.signature(function).parameters.values()
        self._keys: dict[str, Any] = {
            each.name: (Any, ... if each.default is each.empty else each.default)
            for each in filter(_can_be_a_key, others)
        }
        for key in self._keys:
            if key == "name" or hasattr(TokenLoss.Settings, key):
                raise InputError(f"method.name: looptrain uses the name {key} itself. Rename that parameter.")
            if key in ("labels", "targets", "rejected") and self._keys[key][1] is ...:
                raise InputError(
                    f"method.name: a function gets no {key}, only its targets' log-probabilities. For pairs, "
                    "subclass looptrain.PairMethod, and for anything else looptrain.Method."
                )
        vars(self)["Settings"] = create_model("Settings", __base__=TokenLoss.Settings, **self._keys)

    def begin(self, policy: Policy) -> None:
        refuse_mixing(self._losses, "token", policy.device)

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        log_probs = policy.log_probs(batch)
        return Loss.per_token(batch, self._losses(log_probs), {CROSS_ENTROPY.name: -log_probs})

    def derived_metrics(self, means: Mapping[str, float | None]) -> dict[str, float | None]:
        return {"perplexity": perplexity(means.get(CROSS_ENTROPY.name))}

    def _losses(self, log_probs: Tensor) -> Tensor:
        # It gets a copy, which it may change in place.
        return self._function(log_probs.clone(), **{key: getattr(self.settings, key) for key in self._keys})


def _can_be_a_key(parameter: inspect.Parameter) -> bool:
    """A parameter whose default TOML cannot hold, such as a function or infinity, just keeps that default."""
    try:
        json.dumps(None if parameter.default is parameter.empty else parameter.default, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)


def _users_method(code: UserFunction) -> Method:
    given: Any = code.function
    if isinstance(given, Method):
        return copy.copy(given)  # so that one object can serve several runs
    if isinstance(given, type) and issubclass(given, Method):
        return given()
    if isinstance(given, type):
        raise InputError(f"method.name: {shown_name(code.name)} must be a subclass of looptrain.Method.")
    return TokenLoss(given.forward if isinstance(given, torch.nn.Module) else given)


def _checked_settings(method: Method) -> type[MethodConfig]:
    """Its `Settings`, which must have the keys that its parent class needs."""
    parent: Any = next(each for each in type(method).__mro__ if each.__module__.startswith("looptrain."))
    if not issubclass(method.Settings, parent.Settings):
        raise InputError(f"method.name: its Settings must subclass looptrain.{parent.__name__}.Settings.")
    return method.Settings


def _checking_result(method: Method, name: str) -> Callable[..., Any]:
    """The hook of a user's method, refusing a result that training could not use."""
    hook = getattr(method, name)
    # A method that evaluates by itself returns its metric there.
    metric = method.metric if type(method).evaluate is Method.evaluate else None

    @wraps(hook)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        result = hook(*arguments, **keywords)
        if name == "prepare" and not isinstance(result, Step):
            problem = "prepare must return the step, as in dataclasses.replace(step, denominator=...)"
        elif name == "loss" and not isinstance(result, Loss):
            problem = "loss must return looptrain.Loss.per_token(...) or looptrain.Loss.per_group(...)"
        elif name == "loss" and metric and metric.name not in result.metrics:
            problem = f"loss returns no {metric.name}, which is its metric. Add it to the Loss's metrics"
        elif name == "trial_loss" and not getattr(result, "requires_grad", False):
            problem = "loss has no gradient. Compute it from the log-probabilities, with torch"
        else:
            return result
        raise InputError(f"method.name: its {problem}.")

    return checked


def _explaining_errors(hook: Callable[..., Any], code: UserFunction) -> Callable[..., Any]:
    """Turn an exception in a user's method into a message with the line of their file."""

    @wraps(hook)
    def explained(*arguments: Any, **keywords: Any) -> Any:
        try:
            return hook(*arguments, **keywords)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            is_the_models = any(frame.filename == inspect.getfile(Policy) for frame in frames)
            if is_the_models or isinstance(error, LooptrainError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"method.name: {shown_name(code.name)} raised {code.explain(error)}. Correct it, and run the "
                "same command again."
            ) from error

    return explained
