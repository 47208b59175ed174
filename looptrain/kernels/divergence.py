"""The divergence between a student's and a teacher's predictions, with its gradient written out."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from looptrain.kernels.loss import ChunkLoss, LogitTransform, fp32_slices

TeacherLogits = Callable[[slice], Tensor]  # for some of the student's rows, in fp32 and at the temperature


def chunk_divergence(kind: str, transform: LogitTransform, teacher_logits: TeacherLogits) -> ChunkLoss:
    """The loss for `chunked_sum`. A row is right where both models find the same token likeliest."""

    def of_chunk(logits: Tensor, rows: slice, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        theirs = teacher_logits(rows)
        width = min(logits.shape[1], theirs.shape[1])  # beyond that, a vocabulary is only padding
        agrees = None if weights is not None else logits[:, :width].argmax(-1) == theirs[:, :width].argmax(-1)
        losses = []
        for part in fp32_slices(logits):
            scores = transform.apply(logits[part, :width])
            loss, gradient = divergence(kind, scores, theirs[part, :width])
            losses.append(loss)
            if weights is not None:
                logits[part, :width] = transform.backward(scores, gradient, weights[part])
        if weights is not None:
            logits[:, width:] = 0
        return torch.cat(losses), agrees

    return of_chunk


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
