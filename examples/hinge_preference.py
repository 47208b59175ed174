"""A preference loss of your own, for rows with a chosen and a rejected answer. In the config:

[method]
name = "examples/hinge_preference.py:Hinge"
margin = 1.0
"""

import looptrain


class Hinge(looptrain.PairMethod):
    """DPO with a hinge: a pair stops counting once the chosen answer leads by the margin."""

    class Settings(looptrain.PairMethod.Settings):
        margin: float = 1.0

    uses_reference = True

    def pair_loss(self, chosen, rejected):
        lead = self.settings.beta * (chosen.log_ratio - rejected.log_ratio)
        return (self.settings.margin - lead).relu()
