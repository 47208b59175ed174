"""From the examples of one pass to tensors. The shift from tokens to their targets happens here, once."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.layout import Packing
from looptrain.batching.step import MicroBatch
from looptrain.batching.tree import Indices, Tree, build_tree, input_tokens
from looptrain.data.example import Example

_FILLER = Example(np.zeros(2, np.int32), np.array([False, True]))


@dataclass(frozen=True)
class Batch:
    """A prediction is a position and a token that follows it. Examples may have one in common."""

    examples: MicroBatch
    inputs: dict[str, Tensor]  # keywords for the model
    tree: Tree | None  # set where attention has to follow it
    predictors: Tensor  # each prediction's position in the flattened inputs
    target_ids: Tensor  # its token
    weights: Tensor  # and how many examples make it
    predictions: list[Indices]  # for each example, the prediction of each of its targets

    @property
    def size(self) -> int:
        """The tokens that go through the model, padding included."""
        return self.inputs["input_ids"].numel()

    def to(self, device: torch.device) -> "Batch":
        return replace(
            self,
            inputs={name: to_device(tensor, device) for name, tensor in self.inputs.items()},
            predictors=to_device(self.predictors, device),
            target_ids=to_device(self.target_ids, device),
            weights=to_device(self.weights, device),
        )

    def sum_by_example(self, values: Tensor) -> list[float]:
        on_host = values.float().cpu().numpy()
        return [float(on_host[own].sum(dtype=np.float64)) for own in self.predictions[: len(self.examples)]]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait for the passes before it."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def collate(micro_batch: MicroBatch, packing: Packing) -> Batch:
    """An empty micro-batch gives a filler of weight zero, which keeps its rank in step with the others."""
    examples = micro_batch or [_FILLER]
    tree = None if packing == "padded" else build_tree(examples, share=packing == "tree")
    if tree is None:
        inputs, paths = _pad(examples)
    else:
        inputs, paths = {"input_ids": tree.tokens[None], "position_ids": tree.positions[None]}, tree.paths
    targets = [np.flatnonzero(example.is_target) for example in examples]
    predictors = np.concatenate([path[at - 1] for path, at in zip(paths, targets, strict=True)])
    target_ids = np.concatenate([example.input_ids[example.is_target] for example in examples])
    pairs, pair_of_target, counts = np.unique(
        predictors << 32 | target_ids, return_inverse=True, return_counts=True
    )
    return Batch(
        examples=micro_batch,
        inputs={name: torch.from_numpy(array) for name, array in inputs.items()},
        tree=tree if packing == "tree" else None,
        predictors=torch.from_numpy(pairs >> 32),
        target_ids=torch.from_numpy(pairs & 0xFFFFFFFF),
        weights=torch.from_numpy(counts * bool(micro_batch)).float(),
        predictions=np.split(pair_of_target, np.cumsum([len(at) for at in targets])[:-1]),
    )


def _pad(examples: list[Example]) -> tuple[dict[str, Indices], list[Indices]]:
    """Padding goes on the right, where a causal model cannot see it, so any token will do."""
    contexts = [input_tokens(example) for example in examples]
    width = max(len(ids) for ids in contexts)
    input_ids, attention_mask = np.zeros((2, len(examples), width), np.int64)
    for row, ids in enumerate(contexts):
        input_ids[row, : len(ids)], attention_mask[row, : len(ids)] = ids, 1
    paths = [row * width + np.arange(len(ids)) for row, ids in enumerate(contexts)]
    return {"input_ids": input_ids, "attention_mask": attention_mask}, paths
