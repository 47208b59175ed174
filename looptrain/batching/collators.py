"""From a micro-batch's examples to tensors. The shift from inputs to targets happens here, and only here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.layout import Layout, Packing
from looptrain.batching.plan import Group, examples_of, ungrouped
from looptrain.batching.tree import Indices, Tree, build_tree, input_tokens
from looptrain.data.example import Example


@dataclass(frozen=True)
class Batch:
    """A micro-batch as tensors.

    A prediction is a position in the inputs together with the token that should follow it. Where examples
    share a prefix, several of their targets can be one prediction, which is then computed once.
    """

    groups: Sequence[Group]
    inputs: dict[str, Tensor]  # the model's keyword arguments
    tree: Tree | None  # set where attention has to follow a prefix tree
    paths: list[Indices]  # for each example, the positions of its tokens in the flattened inputs
    predictors: Tensor  # each prediction's position in the flattened inputs
    target_ids: Tensor  # each prediction's token
    repeats: Tensor  # for each prediction, the summed weight of the targets that it stands for
    prediction_of_target: Tensor  # for the targets of all examples, in order
    example_of_target: Tensor  # stays on the host
    weights: Tensor  # of each target; stays on the host
    is_filler: bool = False  # run only so that this rank joins the others' collectives; it counts for nothing

    @property
    def examples(self) -> list[Example]:
        return examples_of(self.groups)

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
            repeats=to_device(self.repeats, device),
            prediction_of_target=to_device(self.prediction_of_target, device),
        )

    def sum_by_example(self, values: Tensor) -> Tensor:
        """From a value for each target to a sum for each example, in float64 where the device has it."""
        values = values.float() if values.is_mps else values.double()
        owners = to_device(self.example_of_target, values.device)
        return values.new_zeros(len(self.examples)).index_add(0, owners, values)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host. On CUDA it goes through pinned memory, so that it waits for no earlier kernel."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def batches_for_rank(groups: Sequence[Group], layout: Layout, rank: int) -> list[Batch]:
    """This rank's share of a step. Where it has fewer micro-batches than the others, fillers are added."""

    def filler() -> Batch:
        shortest = min(groups, key=lambda group: sum(map(len, group)))
        return replace(collate_groups([shortest], layout.packing), is_filler=True)

    return [collate_groups(own, layout.packing) if own else filler() for own in layout.split(groups)[rank]]


def collate(examples: Sequence[Example], packing: Packing) -> Batch:
    """One batch in which each example is a group of its own."""
    return collate_groups(ungrouped(examples), packing)


def collate_groups(groups: Sequence[Group], packing: Packing) -> Batch:
    examples = examples_of(groups)
    tree = None if packing == "padded" else build_tree(examples, share=packing == "tree")
    if tree is None:
        inputs, paths = _pad(examples)
    else:
        inputs, paths = {"input_ids": tree.tokens[None], "position_ids": tree.positions[None]}, tree.paths
    targets = [np.flatnonzero(example.is_target) for example in examples]
    predictors = np.concatenate([path[at - 1] for path, at in zip(paths, targets, strict=True)])
    target_ids = np.concatenate([example.input_ids[example.is_target] for example in examples])
    # A position and its token are packed into one integer, so that `unique` finds the repeated pairs.
    pairs, pair_of_target = np.unique(predictors << 32 | target_ids, return_inverse=True)
    weights = np.concatenate([example.token_weights[example.is_target] for example in examples])
    return Batch(
        groups=groups,
        inputs={name: torch.from_numpy(array) for name, array in inputs.items()},
        tree=tree if packing == "tree" else None,
        paths=paths,
        predictors=torch.from_numpy(pairs >> 32),
        target_ids=torch.from_numpy(pairs & 0xFFFFFFFF),
        repeats=torch.from_numpy(np.bincount(pair_of_target, weights)).float(),
        prediction_of_target=torch.from_numpy(pair_of_target),
        example_of_target=torch.from_numpy(np.repeat(np.arange(len(examples)), [len(at) for at in targets])),
        weights=torch.from_numpy(weights),
    )


def _pad(examples: list[Example]) -> tuple[dict[str, Indices], list[Indices]]:
    """Pad on the right, where a causal model cannot see it. Also returns each example's flat positions."""
    rows = [input_tokens(example) for example in examples]
    width = max(map(len, rows))
    input_ids, attention_mask = np.zeros((2, len(examples), width), np.int64)
    for row, ids in enumerate(rows):
        input_ids[row, : len(ids)], attention_mask[row, : len(ids)] = ids, 1
    paths = [row * width + np.arange(len(ids)) for row, ids in enumerate(rows)]
    return {"input_ids": input_ids, "attention_mask": attention_mask}, paths
