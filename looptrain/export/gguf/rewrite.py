"""Copy a GGUF file that another program made, giving it the tokenizer and the settings of the training."""

import re
from pathlib import Path

from looptrain.errors import LooptrainError
from looptrain.export.gguf.file import tensors_of, write_file
from looptrain.export.gguf.sampling import add_sampling
from looptrain.export.gguf.tokenizer import LlamaCppTokenizer
from looptrain.export.gguf.vocabulary import add_stops_and_template, add_vocabulary, vocabulary_kind

# Ollama stores the image and audio towers beside the decoder, and llama.cpp refuses a file that has them.
_TOWER_TENSOR = re.compile(r"^(v|a|mm)\.|vision|visual|audio")
_TOWER_KEY = re.compile(r"\.(vision|audio|mm)\.")
# The reader's own fields, what the writer adds by itself, and a name made from a temporary folder's.
_NOT_COPIED = re.compile(r"^GGUF\.|^general\.(architecture|alignment|name|parameter_count)$")
_ROPE_SCALING = re.compile(r"\.rope\.scaling\.")


def rewrite(
    source: Path, merged: Path, server_tokenizer: LlamaCppTokenizer, stop_token_ids: list[int], file: Path
) -> None:
    """Copy the decoder in `source` to `file`, a tensor at a time. `merged` is what `source` was made from.

    The other programs miss added tokens, stop tokens, the template or how words are split. So the vocabulary
    is written anew wherever looptrain knows its kind.
    """
    import gguf

    try:
        reader = gguf.GGUFReader(source)
    except (ValueError, LookupError) as error:
        raise LooptrainError(f"it wrote a file that cannot be read: {error}") from None
    fields = reader.fields
    writer = gguf.GGUFWriter(file, fields["general.architecture"].contents())
    tensors = [tensor for tensor in tensors_of(reader, source) if not _TOWER_TENSOR.search(tensor.name)]
    embeddings = next((tensor for tensor in tensors if tensor.name == "token_embd.weight"), None)
    if embeddings is None:
        raise LooptrainError("it did not recognize the names of the model's tensors")
    # A file may name a kind of its own, as Gemma 4's does, which then splits text better than ours.
    is_common_kind = fields["tokenizer.ggml.model"].contents() in ("llama", "gpt2")
    if is_common_kind and vocabulary_kind(server_tokenizer.original):
        add_vocabulary(writer, server_tokenizer, embeddings.shape[0])
    add_stops_and_template(writer, server_tokenizer, stop_token_ids)
    add_sampling(writer, merged)
    left_out = [_NOT_COPIED, _TOWER_KEY]
    scaling = fields.get(f"{writer.arch}.rope.scaling.type")
    if scaling and scaling.contents() in ("", "default"):
        left_out.append(_ROPE_SCALING)  # Ollama writes a factor of zero for it, and then divides by that
    for key, field in fields.items():
        if key not in writer.kv_data[0] and field.data and not any(each.search(key) for each in left_out):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    del reader, fields  # they hold an object for every token
    write_file(writer, tensors)
