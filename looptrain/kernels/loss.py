"""Cross-entropy, log-probabilities and distillation losses, computed a chunk of rows at a time.

The results are exact, and the logits of all rows never exist at once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from looptrain.kernels.compilation import compiled
from looptrain.kernels.linear import compute_dtype, input_gradient, linear
from looptrain.runtime.torch_settings import random_state, using_random_state

CHUNK = {"cpu": 2**24, "mps": 2**25, "cuda": 2**27}  # the logits that one call of the head computes
SLICE = {"cpu": 2**19, "mps": 2**23, "cuda": 2**24}  # the logits held in fp32 at once, to fit a CPU's cache
_UNDERFLOW = 80  # at a larger loss, the target's probability is too small for fp32


@dataclass(frozen=True)
class LogitTransform:
    """What a model does after its head: `cap * tanh(scale * logits / cap)`, or the scale alone."""

    vocabulary: int
    scale: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        """The model's own logits in fp32, from the head's."""
        scores = logits.float() if self.scale == 1 else logits.float() * self.scale
        return (scores / self.cap).tanh_().mul_(self.cap) if self.cap else scores

    def at(self, temperature: float) -> "LogitTransform":
        """The transform that also divides by a temperature."""
        return replace(self, scale=self.scale / temperature, cap=self.cap and self.cap / temperature)

    def backward(self, scores: Tensor, gradient: Tensor, weights: Tensor) -> Tensor:
        """Turn the gradient of the transformed logits into the weighted gradient of the head's, in place."""
        if self.cap:
            gradient *= 1 - (scores / self.cap).square_()
        return gradient.mul_(weights[:, None] * self.scale)


# Takes a chunk of the head's logits, its rows and their weights, and returns each row's loss. With weights,
# it overwrites the logits with their gradient. With None, it also returns whether each row was correct.
ChunkLoss = Callable[[Tensor, slice, Tensor | None], tuple[Tensor, Tensor | None]]
TeacherLogits = Callable[[slice], Tensor]  # for some of the student's rows, in fp32 and at the temperature


class LossTask(NamedTuple):
    """A head, and the loss to take of each chunk of its logits."""

    head: nn.Module
    vocabulary: int
    chunk_loss: ChunkLoss
    max_rows: int | None = None  # in one chunk, which CHUNK limits too


def chunked_loss(hidden: Tensor, task: LossTask, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum in fp32, each row's loss, and (only with gradients off) whether each was correct."""
    return _ChunkedLoss.apply(hidden, task, weights, torch.is_grad_enabled(), *_trainable(task.head))


def chunked_log_probs(hidden: Tensor, task: LossTask) -> Tensor:
    """Each target's log-probability in fp32, with a gradient. The task is from `cross_entropy_task`."""
    return _LogProbs.apply(hidden, task, torch.is_grad_enabled(), *_trainable(task.head))


def cross_entropy_task(
    head: nn.Module, transform: LogitTransform, target_ids: Tensor, compile: bool = False
) -> LossTask:
    """Cross-entropy. A row is correct if its target is the likeliest token."""

    def chunk_loss(logits: Tensor, rows: slice, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        arguments = logits, transform, target_ids[rows], weights
        if weights is None:
            is_correct = logits.max(-1).indices == target_ids[rows]
            return _in_slices(*arguments), is_correct
        # The compiled kernel holds nothing in fp32, so it needs no slices.
        function = compiled(_cross_entropy, arguments, 1) if compile and len(logits) > 1 else _in_slices
        return function(*arguments), None

    return LossTask(head, transform.vocabulary, chunk_loss)


def divergence_task(
    head: nn.Module, transform: LogitTransform, kind: str, teacher_logits: TeacherLogits
) -> LossTask:
    """The divergence from a teacher. A row is correct if both models find the same token likeliest."""

    def chunk_loss(logits: Tensor, rows: slice, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        teacher = teacher_logits(rows)
        width = min(logits.shape[1], teacher.shape[1])  # any further tokens only pad the vocabulary
        agrees = (
            None if weights is not None else logits[:, :width].argmax(-1) == teacher[:, :width].argmax(-1)
        )
        losses = []
        for part in _fp32_slices(logits):
            scores = transform.apply(logits[part, :width])
            loss, gradient = divergence(kind, scores, teacher[part, :width])
            losses.append(loss)
            if weights is not None:
                logits[part, :width] = transform.backward(scores, gradient, weights[part])
        if weights is not None:
            logits[:, width:] = 0
        return torch.cat(losses), agrees

    return LossTask(head, transform.vocabulary, chunk_loss)


class _ChunkedLoss(torch.autograd.Function):
    """Each row's weight is known in advance, so forward computes the gradient while it has the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, task: LossTask, weights: Tensor, needs_grad: bool, *trainable: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        losses, correct, ctx.gradients = _sweep(hidden, task, weights if needs_grad else None, trainable)
        ctx.mark_non_differentiable(losses, correct)
        return (losses * weights).sum(), losses, correct

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, *grad_trainable = (gradient.mul_(grads[0]) for gradient in ctx.gradients)
        del ctx.gradients
        return grad_hidden, None, None, None, *grad_trainable


class _LogProbs(torch.autograd.Function):
    """A row's gradient depends only on its own target, so forward computes it and backward only scales it.

    A trained head's gradient needs each target's weight, though, so there backward computes the logits again.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, task: LossTask, needs_grad: bool, *trainable: Tensor) -> Tensor:
        ctx.task, ctx.trainable = task, trainable
        if trainable:  # an adapter on the head may have dropout
            device, ctx.random_state = hidden.device.type, random_state(hidden.device)
            ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ones = hidden.new_ones(len(hidden), dtype=torch.float32) if needs_grad and not trainable else None
        losses, _, gradients = _sweep(hidden, task, ones, ())
        ctx.save_for_backward(*gradients or [hidden])
        return -losses

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        if not ctx.trainable:
            return (saved * -grads[0][:, None]).to(saved.dtype), None, None
        with torch.autocast(*ctx.autocast), using_random_state(saved.device, ctx.random_state):
            grad_hidden, *grad_trainable = _sweep(saved, ctx.task, -grads[0], ctx.trainable)[2]
        return grad_hidden, None, None, *grad_trainable


def _trainable(head: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in head.parameters() if parameter.requires_grad]


def _sweep(
    hidden: Tensor, task: LossTask, weights: Tensor | None, trainable: Sequence[Tensor]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Run the head over all rows. Returns each target's loss, whether it was the likeliest, and gradients.

    With `weights`, the gradients are those of the weighted sum of the losses, for `hidden` and `trainable`.
    Without them there are no gradients, and the likeliest tokens are found instead.
    """
    head, vocabulary, chunk_loss, max_rows = task
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    correct, grad_hidden = torch.zeros_like(losses), torch.empty_like(hidden)
    head_class = _PlainHead if type(head) is nn.Linear else _AnyHead
    projection = head_class(head, () if weights is None else trainable)
    fitting = max(1, CHUNK[hidden.device.type] // vocabulary)
    for rows in _even_slices(len(hidden), min(fitting, max_rows or fitting)):
        logits = projection.logits(hidden[rows], needs_grad=weights is not None)
        losses[rows], is_correct = chunk_loss(logits, rows, None if weights is None else weights[rows])
        if is_correct is None:
            grad_hidden[rows] = projection.backward(logits)
        else:
            correct[rows] = is_correct
        del logits  # before the next chunk's are computed
    return losses, correct, [] if weights is None else [grad_hidden, *projection.gradients]


def _fp32_slices(logits: Tensor) -> list[slice]:
    """The rows that are held in fp32 at once."""
    return _even_slices(len(logits), max(1, SLICE[logits.device.type] // logits.shape[1]))


def _in_slices(
    logits: Tensor, transform: LogitTransform, target_ids: Tensor, weights: Tensor | None
) -> Tensor:
    losses = [
        _cross_entropy(logits[rows], transform, target_ids[rows], None if weights is None else weights[rows])
        for rows in _fp32_slices(logits)
    ]
    return torch.cat(losses)


def _cross_entropy(
    logits: Tensor, transform: LogitTransform, target_ids: Tensor, weights: Tensor | None
) -> Tensor:
    """Each row's loss. Given weights, it overwrites the logits with the gradient of the weighted sum."""
    scores, targets = transform.apply(logits), target_ids[:, None]
    if weights is None:
        return -scores.log_softmax(-1).gather(1, targets)[:, 0]
    # The gradient is the softmax, less 1 at the target. `expm1` keeps that exact where the target is likely.
    if torch.compiler.is_compiling():  # written without `scatter`, which the compiler cannot fuse
        log_sum = scores.logsumexp(-1, keepdim=True)
        losses = log_sum - scores.gather(1, targets)
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        gradient = torch.where(is_target, (-losses).expm1(), (scores - log_sum).exp())
    else:
        losses, gradient = _losses_and_probabilities(scores, targets)
        gradient.scatter_(1, targets, (-losses).expm1())
    logits.copy_(transform.backward(scores, gradient, weights))
    return losses[:, 0]


def _losses_and_probabilities(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    # A plain softmax needs half the exponentials, but its check for underflow would make a GPU sync.
    if scores.is_cpu:
        probabilities = scores.softmax(-1)
        losses = -probabilities.gather(1, targets).log_()
        if losses.max() < _UNDERFLOW:
            return losses, probabilities
    log_probabilities = scores.log_softmax(-1)
    return -log_probabilities.gather(1, targets), log_probabilities.exp_()


def divergence(kind: str, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's divergence in nats, and its gradient for the student's logits."""
    log_p, log_q = student.log_softmax(-1), teacher.log_softmax(-1)
    p, q = log_p.exp(), log_q.exp()
    if kind == "forward_kl":
        return (q * (log_q - log_p)).sum(-1), p - q
    # Jensen-Shannon is the mean of each side's KL divergence from the mixture of both.
    log_other = log_q if kind == "reverse_kl" else torch.logaddexp(log_p, log_q) - math.log(2)
    ratios = log_p - log_other
    own = (p * ratios).sum(-1)
    gradient = p * (ratios - own[:, None])
    if kind == "reverse_kl":
        return own, gradient
    return (own + (q * (log_q - log_other)).sum(-1)) / 2, gradient / 2


class _AnyHead:
    """Runs a head that PEFT has wrapped through its own forward pass and autograd."""

    def __init__(self, head: Any, trainable: Sequence[Tensor]) -> None:
        self.head, self.trainable = head, trainable
        # Summed in fp32 even where FSDP gives 16-bit weights, which would round after every chunk.
        self.gradients = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in trainable]

    def logits(self, hidden: Tensor, needs_grad: bool) -> Tensor:
        self.hidden = hidden.detach().requires_grad_(needs_grad)
        with torch.set_grad_enabled(needs_grad):
            self.output: Tensor = self.head(self.hidden)
        return self.output.detach()

    def backward(self, grad_logits: Tensor) -> Tensor:
        """Add the last chunk's share to `gradients`, and return the gradient of its hidden states."""
        grad_hidden, *parts = torch.autograd.grad(self.output, [self.hidden, *self.trainable], grad_logits)
        del self.output
        for total, part in zip(self.gradients, parts, strict=True):
            total += part
        return grad_hidden


class _PlainHead(_AnyHead):
    """Runs a linear head by hand, since autograd would allocate a new weight gradient for each chunk."""

    def logits(self, hidden: Tensor, needs_grad: bool) -> Tensor:
        if not hasattr(self, "weight"):
            self.weight = self.head.weight.to(compute_dtype(hidden))
        self.hidden = hidden.to(self.weight.dtype)
        return linear(self.hidden, self.weight, self.head.bias)

    def backward(self, grad_logits: Tensor) -> Tensor:
        for parameter, total in zip(self.trainable, self.gradients, strict=True):
            if parameter is self.head.bias:
                total += grad_logits.sum(0, dtype=total.dtype)
                continue
            for tokens in _even_slices(len(total), SLICE[total.device.type] * 4 // total.shape[1]):
                total[tokens].add_(grad_logits[:, tokens].T @ self.hidden)
        return input_gradient(grad_logits, self.weight)


def _even_slices(count: int, max_size: int) -> list[slice]:
    """As few slices of at most `max_size` as cover `count`, all about equally long."""
    size = -(-count // -(-count // max_size))
    return [slice(start, start + size) for start in range(0, count, size)]
