"""Leaves out the probes, a quarter of a tiny run, for tests that are about something else.

It does so only for a plain Llama in fp32 on a CPU, which passes them all. The fast paths themselves still
run. conftest.py says which tests these are.
"""

import torch

from looptrain.model.probes import MATCHES, ProbeResult, choose_paths
from looptrain.rollouts.probe import probe_sampler
from looptrain.runtime.device import Choice

_sampler_probes = {}


def skip_probes(monkeypatch):
    for module in "looptrain.training.tuning.setup", "looptrain.model.probes":
        monkeypatch.setattr(f"{module}.choose_paths", _choose_every_path)
    monkeypatch.setattr("looptrain.rollouts.probe.probe_sampler", _probe_sampler_once)


def _is_plain_llama(policy):
    is_llama = policy.model.config.model_type == "llama" and not getattr(policy.model, "is_quantized", False)
    return is_llama and policy.dtype == torch.float32 and policy.device.type == "cpu"


def _choose_every_path(policy, sample, wanted, *rest):
    if wanted != "auto" or not _is_plain_llama(policy):
        return choose_paths(policy, sample, wanted, *rest)
    policy.packing = "tree"
    policy.use_paths(policy.possible_paths())
    return ProbeResult(Choice("tree", MATCHES), {}, has_unused_weights=False, untrained=[])


def _probe_sampler_once(policy, *rest):
    """This probe also measures a row of the cache, so it runs once for each shape of model."""
    if policy.packing != "tree" or not _is_plain_llama(policy):
        return probe_sampler(policy, *rest)
    config = policy.model.config
    shape = config.num_hidden_layers, config.num_key_value_heads, config.head_dim, policy.vocabulary_size
    if shape not in _sampler_probes or _sampler_probes[shape].fault:
        _sampler_probes[shape] = probe_sampler(policy, *rest)
    return _sampler_probes[shape]
