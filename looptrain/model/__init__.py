"""Loading the base model, and adding quantization and LoRA.

Takes the `[model]` and `[lora]` settings. Gives a `Policy`: the model with its checked fast paths.
"""

import logging

# On import it warns of a missing CPU inference kernel, which training must not use in any case.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
