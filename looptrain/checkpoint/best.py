"""The metric that picks the best checkpoint."""

from looptrain.runtime.summary import Metrics

BEST_METRIC = "eval/loss"  # lower is better


def is_better(evaluation: Metrics, best: Metrics | None) -> bool:
    """Whether an evaluation beats the best one so far. One that was not finite never does."""
    value = evaluation[BEST_METRIC]
    return value is not None and (best is None or value < best[BEST_METRIC])
