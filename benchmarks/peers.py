"""One job trained by a peer: Trainer, alone or with Liger, or TRL, alone or with Unsloth."""

import copy
import tempfile
from contextlib import nullcontext
from functools import lru_cache

import peft
import torch
import transformers
from peft.helpers import disable_input_dtype_casting
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer, TrainingArguments
from transformers.modeling_layers import GradientCheckpointingLayer

from benchmarks.jobs import ALPHA, RANK, SEED, targets_in, tokens_in
from looptrain.runtime.device import DTYPES


def load_base(name, dtype, device, attention, nf4=False):
    options = {"dtype": dtype, "device_map": {"": device}}
    if nf4:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    if attention == "flash_attention_2":
        options["attn_implementation"] = attention
    model = AutoModelForCausalLM.from_pretrained(name, **options)
    model.config.use_cache = False  # with a cache, padding-free rows would see each other
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # it would repack the weights for inference
            module.support_avx512bf16_for_cpu = False
    return model


frozen_base = lru_cache(maxsize=1)(load_base)


def load(job):
    """An untrained model. Frozen weights are read once, and shared by the models that follow."""
    name, device = job.config["model.name"], job.config["train.device"]
    if not job.lora:
        return load_base(name, torch.float32, device, job.attention)
    source = name, DTYPES[job.config["train.precision"]], device, job.attention
    if job.config.get("model.quantization") == "nf4":
        model = load_base(*source, nf4=True)
    else:
        base = frozen_base(*source)
        model = copy.deepcopy(base, memo={id(weight): weight for weight in base.parameters()})
    torch.manual_seed(SEED)
    targets = {"target_modules": "all-linear"}
    if job.adapts_experts:  # PEFT's own all-linear would add the router, and double the experts' rank
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "target_parameters": experts}
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, **targets)
    model = peft.get_peft_model(model, adapter)
    # looptrain draws these a second time. With the same start, the same steps must give the same loss.
    for key, weight in model.named_parameters():
        if ".lora_A." in key:
            weight.data.copy_(torch.nn.init.kaiming_uniform_(torch.empty(weight.shape), a=5**0.5))
    return model


def load_unsloth(job, setting):
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(
        job.config["model.name"],
        max_seq_length=job.config["data.max_length"] * (setting.rows if setting.layout == "flat" else 1),
        load_in_4bit=job.config.get("model.quantization") == "nf4",
        full_finetuning=not job.lora,
    )
    if not job.lora:
        return model
    return FastLanguageModel.get_peft_model(
        model, r=RANK, lora_alpha=ALPHA, use_gradient_checkpointing=setting.checkpointing and "unsloth"
    )


def compile_blocks(model, dynamic):
    """Compile each block and the loss. Trainer's `torch_compile` would trace every layer, for minutes."""
    torch._dynamo.config.recompile_limit = 64  # this process serves many jobs, and must not fall back
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=dynamic)
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    inner.loss_function = torch.compile(inner.loss_function, dynamic=dynamic)


def build_trainer(job, library, setting, model, steps, clock, folder):
    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            clock.begin()

        def on_step_end(self, *_, **__):
            clock.end()

    arguments = {
        "output_dir": folder,
        "per_device_train_batch_size": setting.rows,
        "gradient_accumulation_steps": job.batch // setting.rows,
        "max_steps": len(steps),
        "learning_rate": job.learning_rate,
        "lr_scheduler_type": "constant",
        "bf16": job.config["train.precision"] == "bf16",
        "fp16": job.config["train.precision"] == "fp16",
        "use_cpu": job.config["train.device"] == "cpu",
        "use_liger_kernel": library == "liger",
        "gradient_checkpointing": setting.checkpointing,
        "train_sampling_strategy": "sequential",
        "logging_nan_inf_filter": False,  # it waits for the device after every micro-batch
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    tokenizer = AutoTokenizer.from_pretrained(job.config["model.name"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows, flat = [row for step in steps for row in step], setting.layout == "flat"
    if library in ("trl", "unsloth"):
        import datasets
        import trl

        return trl.SFTTrainer(
            model=model,
            args=trl.SFTConfig(**arguments, padding_free=flat, max_length=None),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[Timing()],
        )
    if flat:
        collator = transformers.DataCollatorWithFlattening(
            return_flash_attn_kwargs=job.attention == "flash_attention_2"
        )
    else:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return Trainer(
        model=model,
        args=TrainingArguments(**arguments),
        train_dataset=rows,
        data_collator=collator,
        callbacks=[Timing()],
    )


def grow_heap(trainer, setting, warm_up, timed):
    """Run the largest timed micro-batch once, with no update, if the warm-up has none as large."""
    largest = max(setting.micro_batches(timed), key=setting.positions)
    if setting.positions(largest) > max(
        map(setting.positions, setting.micro_batches(warm_up)), default=float("inf")
    ):
        trainer.model.train()
        with trainer.accelerator.autocast():
            loss = trainer.compute_loss(trainer.model, dict(trainer.data_collator(largest)))
        loss.backward()
        trainer.model.zero_grad()


@torch.no_grad()
def held_out_loss(trainer, rows):
    model, total = trainer.model.eval(), 0.0
    with trainer.accelerator.autocast(), torch.compiler.set_stance("force_eager"):
        for row in rows:
            inputs = {key: torch.tensor([values], device=model.device) for key, values in row.items()}
            total += model(**inputs).loss.item() * targets_in([row])
    return total / targets_in(rows)


def train_peer(job, library, setting, clock):
    if job.batch % setting.rows:
        raise ValueError(f"micro-batches of {setting.rows} rows do not divide a step of {job.batch}")
    model = load_unsloth(job, setting) if library == "unsloth" else load(job)
    if setting.compiled:
        compile_blocks(model, dynamic=job.lengths_differ)
    # Arranged apart, so that the timed steps hold exactly the rows that looptrain is timed on.
    warm_up, timed = setting.arrange(job.warm_up), setting.arrange(job.timed)
    # Under autocast, PEFT's cast of each input to fp32 is undone at once, and only costs time.
    uncast = disable_input_dtype_casting(model) if job.lora and library != "unsloth" else nullcontext()
    with tempfile.TemporaryDirectory(dir=job.folder) as folder, uncast:
        trainer = build_trainer(job, library, setting, model, warm_up + timed, clock, folder)
        if clock.device.type == "cpu" and not (setting.compiled or setting.checkpointing):
            grow_heap(trainer, setting, warm_up, timed)
        trainer.train()
        clock.wait_for_turn()
        loss = held_out_loss(trainer, job.held_out) if job.held_out else None
    tokens = [tokens_in(step) for step in timed]
    return {"tokens": tokens, "computed": sum(tokens), "loss": loss}
