"""Loading the base model, and adding quantization and LoRA.

Takes the `[model]` and `[lora]` settings. Gives a `Policy`: the model with its checked fast paths.
"""
