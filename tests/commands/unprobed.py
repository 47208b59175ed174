"""A fixture that skips the probes of the fast paths, which take most of a tiny command's time.

Import it into a test file whose subject is not those paths. The paths themselves still run.
"""

import pytest

from looptrain.model.comparison import Probe
from looptrain.rollouts import probe


@pytest.fixture(scope="module", autouse=True)
def unprobed():
    results, probe_sampler = {}, probe.probe_sampler

    def once_for_each_kind(policy, *rest):
        kind = policy.model.config.model_type, policy.dtype, policy.packing
        if kind not in results:
            results[kind] = probe_sampler(policy, *rest)
        return results[kind]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "probe_sampler", once_for_each_kind)
        patch.setattr(Probe, "fault", lambda *_: None)
        patch.setattr(Probe, "refuse_non_causal", lambda _: None)
        yield
