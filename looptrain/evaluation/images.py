"""Before training or evaluating on images: loading the tower, and encoding each image once."""

import time
from collections.abc import Callable, Iterable
from functools import partial

from looptrain.config.schema import ImagesConfig
from looptrain.data.example import Image
from looptrain.data.prepare import PreparedData
from looptrain.data.report import counted
from looptrain.methods.context import Rows
from looptrain.model.base import Base
from looptrain.model.image_probes import add_vision, features_for
from looptrain.model.policy import Policy
from looptrain.model.vision.features import TrainedFeatures, bytes_per_token
from looptrain.reporting.text import megabytes
from looptrain.runtime.device import Choice
from looptrain.runtime.processes import Processes
from looptrain.terminal import progress, say

_AT_ONCE = 8  # images for each rank, between two looks for a request to stop


def set_up_images(
    policy: Policy,
    base: Base,
    data: PreparedData,
    all_rows: Iterable[Rows],
    settings: ImagesConfig,
    processes: Processes,
    stop_before: Callable[[float], None] = lambda seconds: None,
) -> dict[str, Choice[str]]:
    """Let the policy see the rows' images, and cache their features. Call it on every rank."""
    if not (data.processor and (images := _distinct_images(all_rows))):
        return {}
    features, smallest = features_for(policy, base, data.processor), min(images, key=lambda each: each.tokens)
    if isinstance(features, TrainedFeatures):
        add_vision(policy, features, smallest, processes.any_rank)
        return {"images": Choice("encoded in every step", "the tower is trained")}

    token_bytes = bytes_per_token(base.config, policy.dtype)
    cached = features.reserve(images, token_bytes, settings.cache_gb * 1e9)
    size = megabytes(token_bytes * sum(image.tokens for image in cached))
    if len(cached) < len(images):
        say(
            f"The cache has space for {len(cached):,} of {counted(len(images), 'image')}. The others are "
            "encoded whenever they are needed. To be faster, raise images.cache_gb or free some disk space."
        )
    lacking = processes.on_main(lambda: {image.digest for image in cached if not features.has(image)})
    missing = [image for image in images if image.digest in lacking]  # with this machine's own paths
    if missing:
        say(f"Encoding {counted(len(missing), 'image')} once. The features take {size} in {features.folder}.")
    add_vision(policy, features, smallest, processes.any_rank)
    at_once = _AT_ONCE * processes.world_size
    with progress("Encoding images", len(missing), " images") as advance:
        for start in range(0, len(missing), at_once):
            started, part = time.monotonic(), missing[start : start + at_once]
            processes.on_every_rank(partial(features.write, part[processes.rank :: processes.world_size]))
            stop_before(time.monotonic() - started)
            advance(len(part))
    # A machine with a cache of its own lacks the other machines' images.
    if all(map(features.has, images)):
        features.release_tower()
    return {"images": Choice(f"{len(cached):,} of {len(images):,} cached", f"the tower is frozen; {size}")}


def _distinct_images(all_rows: Iterable[Rows]) -> list[Image]:
    examples = (example for split, indices in all_rows for at in indices for example in split.examples(at))
    return list({each.image.digest: each.image for example in examples for each in example.images}.values())
