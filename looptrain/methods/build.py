"""Building the method that `method.name` names: a built-in one, or a user's function, class or object."""

import copy
import inspect
import pkgutil
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, ClassVar

import torch
from pydantic import create_model
from torch import Tensor

from looptrain.batching.collators import Batch
from looptrain.config.fields import short_name
from looptrain.config.load import with_method_settings
from looptrain.config.schema import Config
from looptrain.errors import InputError, LooptrainError
from looptrain.methods import METHODS
from looptrain.methods.context import Rows
from looptrain.methods.loss import Loss
from looptrain.methods.method import Method
from looptrain.methods.metric import Metric
from looptrain.methods.reference import Reference, ReferenceFile
from looptrain.methods.sft import perplexity
from looptrain.model.policy import Policy
from looptrain.runtime.memory import is_out_of_memory
from looptrain.user_code import UserFunction, load_function, shown_name

CROSS_ENTROPY = Metric("cross_entropy", "cross-entropy", higher_is_better=False, is_cross_entropy=True)
_HOOKS = ("setup", "load_models", "trial_loss", "begin", "prepare", "loss", "evaluate")


def load_method(config: Config) -> tuple[Config, Method]:
    """The method, and the config with its `[method]` table checked. This runs a user's own file."""
    name, digests = config.method.name, {}
    if name in METHODS:
        method: Method = pkgutil.resolve_name(METHODS[name])()
    else:
        code = load_function(name, "method.name", also=Method)
        method, digests = _explaining_errors(_users_method, code)(code), {short_name(name): code.digest}
        config = with_method_settings(config, method.Settings)
        for hook in _HOOKS:
            setattr(method, hook, _explaining_errors(getattr(method, hook), code))
    method.settings, method.reference, method.code_digests = config.method, Reference(), digests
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
            for each in others
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        vars(self)["Settings"] = create_model("Settings", __base__=TokenLoss.Settings, **self._keys)

    def trial_loss(self, policy: Policy, batch: Batch) -> Tensor:
        total = self.loss(policy, batch).total
        if not total.requires_grad:
            raise InputError("method.name: its loss has no gradient. Compute it from log_probs, with torch.")
        return total

    def begin(self, policy: Policy) -> None:
        """Refuse a function that mixes tokens, since its update would depend on the micro-batches."""
        log_probs = -torch.linspace(0.1, 4, 8, device=policy.device)
        with torch.no_grad():
            whole = self._losses(log_probs)
            in_parts = torch.cat([self._losses(part) for part in log_probs.split([3, 5])])
        if not torch.allclose(whole, in_parts, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise InputError(
                "method.name: a token's loss depends on the other tokens in its micro-batch, so the update "
                "would depend on the hardware. Use each log-probability alone, or subclass looptrain.Method."
            )

    def loss(self, policy: Policy, batch: Batch) -> Loss:
        log_probs = policy.log_probs(batch)
        return Loss.per_token(batch, self._losses(log_probs), {CROSS_ENTROPY.name: -log_probs})

    def derived_metrics(self, means: Mapping[str, float | None]) -> dict[str, float | None]:
        return {"perplexity": perplexity(means.get(CROSS_ENTROPY.name))}

    def _losses(self, log_probs: Tensor) -> Tensor:
        # It gets a copy, which it may change in place.
        return self._function(log_probs.clone(), **{key: getattr(self.settings, key) for key in self._keys})


def _users_method(code: UserFunction) -> Method:
    given: Any = code.function
    if isinstance(given, Method):
        return copy.copy(given)  # so that one object can serve several runs
    if isinstance(given, type) and issubclass(given, Method):
        return given()
    if isinstance(given, type):
        raise InputError(f"method.name: {shown_name(code.name)} must be a subclass of looptrain.Method.")
    return TokenLoss(given.forward if isinstance(given, torch.nn.Module) else given)


def _explaining_errors(hook: Callable[..., Any], code: UserFunction) -> Callable[..., Any]:
    """Turn an exception in a user's method into a message with the line of their file."""

    @wraps(hook)
    def explained(*arguments: Any) -> Any:
        try:
            return hook(*arguments)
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
