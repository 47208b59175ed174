"""The sampler in each precision, judged by the stock model in fp32."""

from itertools import product

import pytest
import torch
from peft import PeftModel

from looptrain.config.schema import TrainConfig
from looptrain.rollouts.probe import inference_sampler
from looptrain.rollouts.sampling import Sampling
from looptrain.runtime.processes import distributed_job
from tests.gpu.card import DTYPES, grid
from tests.runs import planned
from tests.tiny import make_model

# How far below the reference's largest logit a chosen token may be, in standard deviations of the logits.
SLACK = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.4}


@pytest.mark.parametrize(
    ("kind", "precision"),
    grid(
        product(["window", "hybrid"], DTYPES),
        h100=[("window", "bf16")],
        t4=[("hybrid", "fp16")],
    ),
)
def test_greedy_and_sampled_answers(gpu_run, card, request, kind, precision):
    dtype = DTYPES[precision]
    if dtype == torch.bfloat16:
        request.getfixturevalue("ampere")
    config = gpu_run()

    def model(dtype):
        if kind == "hybrid":
            return make_model("qwen3_5_text", max_position_embeddings=2048).to(dtype).eval()
        base = card.stock_model(config.model.name, dtype=dtype)
        return PeftModel.from_pretrained(base, config.lora.adapter, torch_device=base.device.type).eval()

    prompts = [each.input_ids[:-1].tolist() for each in planned(config)[0][0]]
    with distributed_job(TrainConfig(device="cuda", precision="fp32", tf32=False)) as processes:
        sampler = inference_sampler(model(dtype).cuda(), processes, list(range(3, 250, 9)))
        assert sampler.fault is None
        answers, seeds = sampler.answer(prompts, 12), [(row,) for row in range(len(prompts))]
        drawn, again = (sampler.answer(prompts, 12, Sampling(1.0, 40, 0.9), seeds) for _ in range(2))
    assert drawn == again != answers
    with card.on_the_host():
        reference = model(torch.float32)
        reference = reference if card.simulated else reference.cuda()
        for prompt, answer in zip(prompts, answers, strict=True):
            ids = torch.tensor([prompt + answer], device=reference.device)
            logits = reference(input_ids=ids).logits[0, len(prompt) - 1 : -1].detach()
            chosen = logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
            assert ((logits.amax(1) - chosen) / logits.std(1)).max() <= SLACK[dtype]
