"""Check a GGUF file in Transformers, for a machine without llama.cpp."""

from functools import partial
from pathlib import Path

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedModel

from looptrain.export.check import Checks, check_failed
from looptrain.export.gguf.write import ARCHITECTURES, tensors_of
from looptrain.model.gguf.read import read_config, read_model
from looptrain.model.stored.lazy import LazyTensor
from looptrain.runtime.memory import free_bytes


def check_in_transformers(file: Path, gguf_type: str, checks: Checks) -> None:
    """Compare the file's next-token probabilities with the trained model's, if Transformers can read it."""
    try:
        model = read_back(file)
    except ValueError as error:
        checks.skipped(f"the predictions, because Transformers cannot read the file: {error}")
    else:
        checks.compare("Transformers", gguf_type, checks.predictions_of(model))


def read_back(file: Path) -> PreTrainedModel:
    """The file as a float32 model. A Llama-like one reads each weight when it is used, and then drops it."""
    import gguf

    reader = gguf.GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    tensors = {tensor.name: tensor for tensor in tensors_of(reader, file)}
    count = sum(tensor.n_elements for tensor in reader.tensors)
    del reader  # it holds an object for every token
    if architecture not in ARCHITECTURES.values() or any("_exps." in name for name in tensors):
        # Only Transformers' own reader knows how other architectures are stored, and it reads all at once.
        if 2 * count * torch.float32.itemsize > free_bytes(torch.device("cpu")):
            raise ValueError("it does not fit in memory")
        return read_model(file, torch.float32)

    config = read_config(file)
    with init_empty_weights(include_buffers=False):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    tensors.setdefault("output.weight", tensors["token_embd.weight"])

    def read(name: str) -> torch.Tensor:
        weight = torch.from_numpy(gguf.dequantize(tensors[name].data(), tensors[name].kind))
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            # The file interleaves the two halves of each head.
            return weight.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return weight

    for path, module in model.named_modules():
        for leaf, empty in list(module.named_parameters(recurse=False)):
            name = f"{names.get_name(path)}.{leaf}"
            if name not in tensors:
                raise check_failed(f"it has no {name}")
            setattr(module, leaf, torch.nn.Parameter(LazyTensor(empty, partial(read, name)), False))
    return model.eval()
