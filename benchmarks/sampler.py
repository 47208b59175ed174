"""The sampler beside Transformers' `generate` and its continuous batching, on the same greedy answers.

    python -m benchmarks.sampler alpaca_en.json
    python -m benchmarks.sampler --synthetic 1b   # random weights and tokens, with no network
    python -m benchmarks.sampler --synthetic 8b --token-time   # a token of 128 answers, with no peer

looptrain runs a LoRA adapter unmerged. The peers get the merged model, and looptrain's allocator settings.
`generate` is timed at several batch sizes on prompts sorted by length, and its best counts. The contenders
take turns, and each one's time is the median of its rounds.
"""

import argparse
import copy
import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from benchmarks import synthetic
from looptrain.config.schema import LoraConfig
from looptrain.errors import cause_of
from looptrain.model.lora import add_adapter
from looptrain.rollouts.probe import inference_sampler
from looptrain.rollouts.sampling import Sampling
from looptrain.runtime.device import DTYPES, now
from looptrain.runtime.processes import inference_job
from looptrain.runtime.torch_settings import without_cudnn_attention

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SYSTEM_TOKENS = 64, 600
SHAPES = synthetic.MODELS | {"tiny": synthetic.SMALL_MODELS["1b"]}
TIMED_ANSWERS, TIMED_TOKENS = 128, 128
MEAN_ANSWER = 35  # tokens, for SmolLM2 on the Alpaca prompts


def real_case(name, alpaca):
    """The model's location, its stop tokens, and each workload's prompts with its limit on new tokens."""
    tokenizer, rows = AutoTokenizer.from_pretrained(name), json.loads(alpaca.read_text(encoding="utf-8"))
    asked = ["\n\n".join(filter(None, (row["instruction"], row["input"]))) for row in rows[:PROMPTS]]
    examples = "\n".join(f"Q: {row['instruction']}\nA: {row['output']}" for row in rows[PROMPTS:200])
    system = tokenizer.decode(tokenizer.encode(f"Rollout as in these examples.\n{examples}")[:SYSTEM_TOKENS])

    def prompts(*opening):
        chats = ([*opening, {"role": "user", "content": text}] for text in asked)
        return [
            tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats
        ]

    under_system = prompts({"role": "system", "content": system})
    return name, [tokenizer.eos_token_id], {"plain": (prompts(), 96), "system prompt": (under_system, 24)}


def synthetic_case(shape, folder, device):
    """As `real_case`. So many tokens end an answer that the answers are about as long as the real ones."""
    # With a tied head or small weights, a random model repeats one token and so never stops.
    shape = replace(shape, tied=False, more=shape.more | {"initializer_range": 2 / shape.width**0.5})
    synthetic.save_model(shape, folder, device)

    def prompts(shared):
        rows = replace(synthetic.ROWS["alpaca"], shared=shared, answer=(1, 0))
        return [row["input_ids"] for row in synthetic.make_rows(rows, PROMPTS, shape.vocabulary)]

    work = {"plain": (prompts(24), 96), "system prompt": (prompts(SYSTEM_TOKENS), 24)}
    return folder, list(range(0, shape.vocabulary, MEAN_ANSWER)), work


def by_generate(model, prompts, limit, stops, size):
    order, answers = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), {}
    ends = set(stops)
    for start in range(0, len(order), size):
        batch = [prompts[index] for index in order[start : start + size]]
        width = len(batch[-1])
        ids = torch.tensor([[0] * (width - len(row)) + row for row in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=model.device)
        with without_cudnn_attention():
            output = model.generate(
                input_ids=ids, attention_mask=mask, generation_config=greedy(limit, stops)
            )
        for index, row in zip(order[start:], output[:, width:].tolist(), strict=False):
            answers[index] = row[: next((at + 1 for at, token in enumerate(row) if token in ends), limit)]
    return [answers[index] for index in range(len(prompts))]


def by_continuous_batching(model, prompts, limit, stops):
    from transformers import ContinuousBatchingConfig

    settings = ContinuousBatchingConfig(num_blocks=256, max_batch_tokens=1024)  # or it takes all free memory
    options = {"generation_config": greedy(limit, stops), "continuous_batching_config": settings}
    results = model.generate_batch(prompts, progress_bar=False, **options)
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


def greedy(limit, stops):
    return GenerationConfig(max_new_tokens=limit, do_sample=False, eos_token_id=stops, pad_token_id=stops[0])


def with_adapter(model):
    torch.manual_seed(0)
    adapted = add_adapter(model, LoraConfig(), []).eval()
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.copy_(0.002 * torch.randn(weight.shape))
    return adapted


def timed(function, device):
    started = now(device)
    return function(), now(device) - started


def faults(sampler):
    return {"fault": sampler.fault or sampler.graph_fault, "graphs": sampler.use_graphs}


def token_time(adapted, processes, prompt, rounds):
    """The milliseconds for one sampled token of many answers, apart from reading their prompts."""
    sampler, rows = inference_sampler(adapted, processes, []), range(TIMED_ANSWERS)

    def seconds(tokens):
        arguments = [[*prompt, row] for row in rows], tokens, Sampling(1.0), [(row,) for row in rows]
        return timed(partial(sampler.answer, *arguments), processes.device)[1]

    seconds(1 + TIMED_TOKENS)  # this captures the graphs
    times = [1000 * (seconds(1 + TIMED_TOKENS) - seconds(1)) / TIMED_TOKENS for _ in range(rounds)]
    return {"answers": TIMED_ANSWERS, "milliseconds_a_token": round(median(times), 2)} | faults(sampler)


def race(adapted, processes, stops, work, sizes, continuous, rounds):
    """Yield a line for each contender on each workload."""
    merged = copy.deepcopy(adapted).merge_and_unload()
    sampler = inference_sampler(adapted, processes, stops)
    by_generate(merged, [[1, 2, 3]], 2, stops, 1)  # the sampler's probe has warmed it up as much
    for name, (prompts, limit) in work.items():
        contenders = {"looptrain": partial(sampler.answer, prompts, limit)}
        contenders |= {
            f"generate, {n} at once": partial(by_generate, merged, prompts, limit, stops, n) for n in sizes
        }
        if continuous:
            contenders["continuous batching"] = partial(by_continuous_batching, merged, prompts, limit, stops)
        results = {contender: [] for contender in contenders}
        for contender in [*contenders] * rounds:
            try:
                if contender in results:
                    results[contender].append(timed(contenders[contender], processes.device))
            except Exception as error:
                if contender == "looptrain":
                    raise
                del results[contender]
                yield {"work": name, "contender": contender, "failed": cause_of(error)}
        seconds = {contender: median(each[1] for each in runs) for contender, runs in results.items()}
        for contender, ((answers, _), *_) in results.items():
            pairs = zip(results["looptrain"][0][0], answers, strict=True)
            yield {
                "work": name,
                "contender": contender,
                "seconds": round(seconds[contender], 2),
                "times_ours": round(seconds[contender] / seconds["looptrain"], 2),
                "tokens": sum(map(len, answers)),
                "equal_answers": sum(ours == theirs for ours, theirs in pairs),
                **faults(sampler),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("alpaca", nargs="?", type=Path, help="rows with an instruction, an input and an output")
    data.add_argument("--synthetic", choices=SHAPES)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--sizes", type=int, nargs="*", default=[8, 16, 32, 64], help="for `generate`")
    parser.add_argument("--no-continuous", action="store_true")
    parser.add_argument("--only", choices=["plain", "system prompt"])
    parser.add_argument("--precision", choices=DTYPES, help="default: the device's own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--token-time", action="store_true", help="time one token, and race nobody")
    args = parser.parse_args()
    with inference_job() as processes, tempfile.TemporaryDirectory() as folder:
        if args.synthetic:
            location, stops, work = synthetic_case(SHAPES[args.synthetic], folder, processes.device)
        else:
            location, stops, work = real_case(args.model, args.alpaca)
        dtype = DTYPES.get(args.precision, processes.placement.dtype)
        model = with_adapter(AutoModelForCausalLM.from_pretrained(location, dtype=dtype).to(processes.device))
        if args.token_time:
            lines = [token_time(model, processes, work["plain"][0][0], args.rounds)]
        else:
            work = {args.only: work[args.only]} if args.only else work
            lines = race(model, processes, stops, work, args.sizes, not args.no_continuous, args.rounds)
        for line in lines:
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
