"""Letting a policy see, once its way to take images has matched the model's own forward pass with pixels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looptrain.batching.collators import collate
from looptrain.data.example import Example, Image, PlacedImage
from looptrain.data.render.processor import ImageProcessor
from looptrain.errors import InputError
from looptrain.model.architecture import towers_of
from looptrain.model.base import Base
from looptrain.model.comparison import AnyRank, fault_on_any_rank, relative_error
from looptrain.model.policy import Policy
from looptrain.model.vision.features import FrozenFeatures, TrainedFeatures, frozen_dtype
from looptrain.model.vision.inputs import Vision
from looptrain.model.vision.tower import Tower, for_function, load_towers, picture_of

_TEXT = "Look at this: {} What does it show? A grey heron stands in shallow water, waiting for a fish."
_TARGETS = 16
# The relative error allowed in the targets' log-probabilities: with the model's own kernels, and with ours.
_SAME_KERNELS = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 0.02}
_OTHER_KERNELS = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}


def features_for(policy: Policy, base: Base, processor: ImageProcessor) -> FrozenFeatures | TrainedFeatures:
    """Features from the model's own towers if it has them, and else from the base's."""
    towers, device = towers_of(policy.model).values(), policy.device
    own = Tower(policy.model, processor, policy.dtype, device)
    if any(weight.requires_grad for tower in towers for weight in tower.parameters()):
        return TrainedFeatures(own)
    dtype = frozen_dtype(policy.dtype)
    return FrozenFeatures(
        lambda: own if towers else Tower(load_towers(base, dtype, device), processor, dtype, device)
    )


def add_vision(
    policy: Policy, features: FrozenFeatures | TrainedFeatures, image: Image, any_rank: AnyRank
) -> None:
    """Let the policy take images, or refuse the model. `image` is one to try. Call it on every rank."""
    tower = features.tower
    inputs = tower.processor.inputs([picture_of(image)], _TEXT.format(tower.processor.token))
    ids = inputs["input_ids"][0].numpy().astype(np.int32)
    places = np.flatnonzero(ids == tower.processor.placeholder_id).tolist()
    is_target = np.arange(len(ids)) >= max(len(ids) - _TARGETS, places[-1] + 1)
    sample = Example(ids, is_target, images=(PlacedImage(image, places[0], places[-1] + 1),))
    policy.vision = Vision(policy.model, features, sample, policy.device)

    def with_pixels(model: Any) -> Tensor:
        with tower.lent_to(model):
            given = for_function(tower.inner.forward, inputs, policy.device)
            logits = model(**given, use_cache=False, logits_to_keep=sample.targets + 1).logits
        log_probs = logits[0, -sample.targets - 1 : -1].float().log_softmax(-1).cpu()
        return log_probs.gather(1, torch.from_numpy(ids[is_target]).long()[:, None])[:, 0]

    def check() -> str | None:
        expected = policy.call_model(with_pixels)
        return _difference(_plain_log_probs(policy), expected, _SAME_KERNELS[policy.dtype])

    if fault := _fault_of(policy, check, any_rank):
        raise InputError(
            f"model.name: {policy.model.config.model_type} cannot be given images here, since that does not "
            f"match its own forward pass: {fault}. Choose a model of a family listed in docs/images.md."
        )


def fall_back_for_images(policy: Policy, any_rank: AnyRank) -> str | None:
    """Turn the packing and the fast paths off if they fail on images, and say why. Call it on every rank."""
    if not policy.vision:
        return None
    sample = policy.vision.sample
    # A second answer shares the image. The same tokens without it must not.
    others = [sample.with_answer(sample.input_ids[:3]), Example(sample.input_ids, sample.is_target)]

    @torch.no_grad()
    def check() -> str | None:
        found = policy.log_probs(collate([*others, sample], policy.packing))[-sample.targets :]
        return differs_from_plain(policy, found)

    if fault := _fault_of(policy, check, any_rank):
        policy.packing = "padded"
        policy.use_paths([])
    return fault


def _fault_of(policy: Policy, check: Callable[[], str | None], any_rank: AnyRank) -> str | None:
    was_training = policy.training
    fault = fault_on_any_rank(policy.eval(), check, any_rank)
    policy.train(was_training)
    return fault


def differs_from_plain(policy: Policy, found: Tensor) -> str | None:
    """Compare log-probabilities of the sample's targets with those that no fast path gives."""
    may_be_tf32 = policy.dtype == torch.float32 and policy.device.type == "cuda"  # it rounds as fp16 does
    tolerance = _OTHER_KERNELS[torch.float16 if may_be_tf32 else policy.dtype]
    return _difference(found.cpu(), _plain_log_probs(policy), tolerance)


@torch.no_grad()
def _plain_log_probs(policy: Policy) -> Tensor:
    assert policy.vision
    paths = policy.paths
    policy.use_paths([])
    try:
        return policy.log_probs(collate([policy.vision.sample], "padded")).cpu()
    finally:
        policy.use_paths(paths)


def _difference(found: Tensor, expected: Tensor, tolerance: float) -> str | None:
    error = relative_error(found, expected)
    return None if error <= tolerance else f"with an image, the losses differed by {error:.1%}"
