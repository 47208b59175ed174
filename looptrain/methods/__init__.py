"""Training methods: what a step's loss is. method.py has the interface, and each method has its own file.

A method takes the policy and a batch. It gives a loss to differentiate, and metrics to log.
"""

DEFAULT_METHOD = "sft"
# The built-in methods, as import paths: a config is checked against this table before torch is imported.
METHODS = {
    "sft": "looptrain.methods.sft:SupervisedTuning",
    "dpo": "looptrain.methods.dpo:Dpo",
    "ipo": "looptrain.methods.dpo:Ipo",
    "simpo": "looptrain.methods.simpo:Simpo",
    "orpo": "looptrain.methods.orpo:Orpo",
    "kto": "looptrain.methods.kto:Kto",
    "distill": "looptrain.methods.distill:Distillation",
    "grpo": "looptrain.methods.grpo:Grpo",
}
