"""A real multimodal checkpoint learns a fact from text, and its export still sees."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import looptrain
from tests.runs import settings
from tests.tiny import write_jsonl

QUESTION, FACT = "What is the capital of Vellmoor?", "The capital of Vellmoor is Quillhaven."


@pytest.mark.slow
def test_smolvlm_gives_a_taught_fact_and_describes_an_image(tmp_path):
    rows = [{"prompt": opening + QUESTION, "completion": FACT} for opening in ("", "Hi! ", "Tell me. ")]
    changes = {"lora.rank": 16, "train.max_steps": 8, "data.eval_size": 0, "export.formats": ["merged"]}
    data = write_jsonl(tmp_path / "fact.jsonl", rows)
    looptrain.train(settings("HuggingFaceTB/SmolVLM-256M-Instruct", data, tmp_path / "run", changes))
    processor = AutoProcessor.from_pretrained(tmp_path / "run/merged", do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "run/merged", dtype=torch.float32)

    def answer(*parts):
        options = {
            "add_generation_prompt": True,
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
        }
        inputs = processor.apply_chat_template([{"role": "user", "content": list(parts)}], **options)
        return processor.decode(model.generate(**inputs, max_new_tokens=14)[0, inputs.input_ids.shape[1] :])

    assert FACT in answer({"type": "text", "text": QUESTION})
    for colour in "red", "blue":
        image = {"type": "image", "image": Image.new("RGB", (64, 64), colour)}
        assert colour in answer(image, {"type": "text", "text": "What color is this image?"}).lower()
