"""A tiny model and processor of each family that sees, synthetic pictures, and a naive loss with pixels."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast

from looptrain.data.render.processor import load_processor
from tests.tiny import ARCHITECTURES, make_tokenizer

VOCABULARY = 304
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"initializer_range": 0.2}
_SQUARE = _TOWER | {"image_size": 32, "patch_size": 8}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
_LLAMA = ARCHITECTURES["llama"] | {"model_type": "llama"}
_GRID = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_GRID["rope_parameters"]["partial_rotary_factor"] = 1.0
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES]
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
_QWEN_PIXELS["size"] = {"shortest_edge": 256, "longest_edge": 4096}
_GEMMA_NAMES = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_GEMMA_NAMES |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
_WINDOW = {"sliding_window": 12}  # shorter than some images, and longer than others


def _idefics(name):
    return {
        "config": {"text_config": _LLAMA, "vision_config": _SQUARE, "scale_factor": 2},
        "tokens": _IDEFICS_TOKENS,
        "processor": {"processor_class": f"{name}Processor", "image_seq_len": 4},
        "pixels": {
            "image_processor_type": f"{name}ImageProcessor",
            "max_image_size": {"longest_edge": 32},
            "size": {"longest_edge": 96},
        },
    }


def _qwen(name, text, **tower):
    return {
        "config": {"text_config": text | _GRID, "vision_config": _QWEN_TOWER | tower},
        "tokens": _QWEN_TOKENS,
        "written": _QWEN_IMAGE,
        "processor": {"processor_class": f"{name}Processor"},
        "pixels": _QWEN_PIXELS,
    }


# The first of a family's `tokens` is its placeholder. `written` is what its template writes, if not that.
FAMILIES = {
    "idefics3": _idefics("Idefics3"),
    "smolvlm": _idefics("SmolVLM"),
    "llava": {
        "config": {"text_config": _LLAMA, "vision_config": _SQUARE | {"model_type": "clip_vision_model"}},
        "tokens": ["<image>"],
        "written": "<image>\n",
        "processor": {
            "processor_class": "LlavaProcessor",
            "patch_size": 8,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "pixels": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 32},
            "crop_size": {"height": 32, "width": 32},
        },
    },
    "mistral3": {
        "config": {
            "text_config": ARCHITECTURES["qwen3"] | {"model_type": "mistral"},
            "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16, "patch_size": 6},
        },
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 6, "spatial_merge_size": 2},
        "pixels": {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 6,
            "size": {"longest_edge": 60},
        },
    },
    "qwen2_5_vl": _qwen("Qwen2_5_VL", ARCHITECTURES["qwen2"], window_size=16, fullatt_block_indexes=[1]),
    "qwen3_vl": _qwen(
        "Qwen3VL", ARCHITECTURES["qwen3"], deepstack_visual_indexes=[0], num_position_embeddings=16
    ),
    "qwen3_5": _qwen("Qwen3VL", ARCHITECTURES["qwen3_5_text"], num_position_embeddings=16),
    "gemma3": {
        "config": {
            "text_config": ARCHITECTURES["gemma3_text"] | _WINDOW,
            "vision_config": _SQUARE,
            "mm_tokens_per_image": 16,
        },
        "tokens": _GEMMA_NAMES,
        "written": "<boi>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
    },
    "gemma4": {
        "config": {
            "text_config": ARCHITECTURES["gemma4_text"]
            | _WINDOW
            | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": VOCABULARY},
            "vision_config": _TOWER
            | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
            | {"patch_size": 4, "pooling_kernel_size": 2},
        },
        "tokens": _GEMMA_NAMES,
        "processor": {"processor_class": "Gemma4Processor"},
        "pixels": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "pooling_kernel_size": 2},
    },
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_family(folder, name):
    """Write the model, tokenizer and processor, in the files that such a model has on the Hub."""
    family = FAMILIES[name]
    tokens = list(family["tokens"].values() if isinstance(family["tokens"], dict) else family["tokens"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer().backend_tokenizer,
        eos_token="<|im_end|>",
        extra_special_tokens=family["tokens"],
        chat_template=_TEMPLATE.replace("IMAGE", family.get("written", tokens[0]).replace("\n", "\\n")),
    )
    settings = json.loads(json.dumps(family["config"]))
    common = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    settings["text_config"] |= common | {"initializer_range": 0.1}
    config = AutoConfig.for_model(name, **settings)
    config.image_token_id = tokenizer.convert_tokens_to_ids(tokens[0])
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():  # Gemma 3's projector starts at zero, and would hide every image
        if weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(family["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(family["pixels"]))
    return folder


def picture(seed, size=(32, 32)):
    """Coloured blocks, which stay distinct at any size."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def chat(*turns):
    """Messages from alternating turns. A turn is a text, or a list of texts and image files."""

    def parts(turn):
        return [
            {"type": "image", "image": p} if p.endswith(".png") else {"type": "text", "text": p} for p in turn
        ]

    return [
        {"role": ("user", "assistant")[at % 2], "content": turn if isinstance(turn, str) else parts(turn)}
        for at, turn in enumerate(turns)
    ]


def save_pictures(folder):
    """Three pictures. a.png and b.png have one size, and so the same tokens."""
    for seed, (name, size) in enumerate({"a": (40, 24), "b": (40, 24), "c": (30, 64)}.items()):
        picture(seed, size).save(folder / f"{name}.png")


CHATS = [
    chat(["a.png", "What is it?"], "A pier."),
    chat(["b.png", "What is it?"], "A heron."),  # another image under the same question
    chat(["a.png", "Who is there?"], "No one at all."),  # the same image under another question
    chat(["Compare ", "c.png", " with ", "a.png"], "They differ."),
    chat(["b.png", "One?"], "Yes.", ["c.png", "Two?"], "No."),
    chat("What is 2 plus 3?", "It is 5."),
]


def saved_processor(folder, base):
    """The saved processor. For some families, `AutoProcessor` needs torchvision, which may be absent."""
    try:
        return AutoProcessor.from_pretrained(folder)
    except (ImportError, ValueError, TypeError):
        copy = shutil.copytree(folder, folder.with_name("with-config"), dirs_exist_ok=True)
        shutil.copy(Path(base, "config.json"), copy)
        return load_processor(str(copy), None, "auto").own


def own_inputs(processor, messages, folder, **options):
    """One chat as the processor alone makes it."""
    parts = [part for each in messages if not isinstance(each["content"], str) for part in each["content"]]
    pictures = [Image.open(folder / part["image"]) for part in parts if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, **options)
    images = {"images": [pictures]} if pictures else {}
    inputs = processor(text=[text], add_special_tokens=False, padding=False, return_tensors="pt", **images)
    return {name: value for name, value in inputs.items() if name != "num_soft_tokens_per_image"}


def answer_log_probs(model, processor, messages, folder):
    """The log-probability of each token of the answers, by the model's own forward pass with pixels."""
    inputs = own_inputs(processor, messages, folder)
    ids, log_probs = inputs["input_ids"][0], model(**inputs).logits[0].float().log_softmax(-1)
    targets = []
    for at in range(1, len(messages), 2):
        start = own_inputs(processor, messages[:at], folder, add_generation_prompt=True)["input_ids"].shape[1]
        targets += range(start, own_inputs(processor, messages[: at + 1], folder)["input_ids"].shape[1] - 1)
    targets = torch.tensor(targets)
    return log_probs[targets - 1, ids[targets]]


def naive_loss(model, processor, chats, folder):
    return -torch.cat([answer_log_probs(model, processor, each, folder) for each in chats]).mean()
