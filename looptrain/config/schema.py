"""Every setting, with its type, default and meaning. docs/config.md is generated from this file."""

import re
from enum import Enum
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_DURATION = re.compile(r"(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m)?(?:(\d+(?:\.\d+)?)s)?")


def seconds(duration: str) -> float:
    match = _DURATION.fullmatch(duration)
    if not match or not duration:
        raise ValueError('write a duration such as "90s", "10m" or "3h50m"')
    return sum(float(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def _duration(text: str) -> str:
    seconds(text)
    return text


def _share_or_count(value: float) -> float:
    if value >= 1 and value != int(value):
        raise ValueError("write a share below 1, or a whole count")
    return int(value) if value >= 1 else value


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError('name a text encoding that Python knows, such as "cp1250" or "gbk"') from None
    return name


def _sequence(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


class OnResume(Enum):
    """Whether a setting may differ when a run is resumed. It is FIXED unless its type says otherwise."""

    FIXED = "fixed"
    FREE = "free"
    SAME_WEIGHTS = "free if the base's weights stay the same"
    SAME_TOKENS = "free if the tokens stay the same"


Value = TypeVar("Value")
Free = Annotated[Value, OnResume.FREE]
SameWeights = Annotated[Value, OnResume.SAME_WEIGHTS]
SameTokens = Annotated[Value, OnResume.SAME_TOKENS]

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Duration = Annotated[str, AfterValidator(_duration)]
ShareOrCount = Annotated[int | float, Field(ge=0), AfterValidator(_share_or_count)]
Score = Literal["exact_match", "final_number", "valid_json", "tool_call", "stops"]
ExportFormat = Literal["merged", "gguf", "ollama"]
GgufType = Literal["F16", "Q8_0", "Q4_0", "Q2_K", "Q3_K_M", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelConfig(Section):
    name: SameWeights[Name]
    """A Hub id, a folder, a .gguf file, or `ollama:NAME`."""
    revision: SameWeights[Name | None] = None
    """A branch, tag or commit on the Hub."""
    quantization: Literal["none", "nf4", "fp4", "int8"] = "none"
    """How bitsandbytes stores the frozen weights. Needs `[lora]`."""
    double_quant: bool = True
    """Quantize the 4-bit scales too."""
    chat_template: SameTokens[Name] = "auto"
    """`auto` is the model's own; or a .jinja file; or `none` for plain text."""
    attention: Free[Literal["auto", "sdpa", "eager", "flash_attention_2"]] = "auto"
    """The model's own attention, used for flat and padded batches and for generation."""
    added_tokens: SameTokens[list[Name]] = []
    """New tokens. Their embedding rows are trained."""
    trust_remote_code: Free[bool] = False
    """Run Python code that comes with the model."""


class LoraConfig(Section):
    rank: Count = 16
    """The rank of each update."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """The update is scaled by alpha / rank."""
    dropout: Share = 0.0
    """Dropout on the adapter's input."""
    targets: Literal["all-linear"] | Annotated[list[Name], Field(min_length=1)] = "all-linear"
    """Module names. `all-linear` leaves the head out, and may stand in the list beside `lm_head`."""
    train_modules: list[Name] = []
    """Modules that are trained in full."""
    dora: bool = False
    """Weight-decomposed LoRA."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank)."""
    adapter: Name | None = None
    """An adapter to continue from. Its own rank, alpha and targets are used."""


class SystemByColumn(Section):
    column: Name
    """The column whose value picks the system prompt."""
    values: dict[str, str] = {}
    """The system prompt for each value."""
    default: str | None = None
    """The system prompt for any other value."""


class SourceSettings(Section):
    """Keys of `[data]` that each source may set for itself."""

    format: SameTokens[Name] = "auto"
    """The rows' format, where detection is not wanted."""
    columns: SameTokens[dict[str, str]] = {}
    """Which column holds the prompt, the completion and so on, as in `{ prompt = "Q", completion = "A" }`."""
    encoding: SameTokens[Annotated[Name, AfterValidator(_text_encoding)] | None] = None
    """The encoding of text files, such as `cp1250` or `gbk`. Unset: UTF-8, -16, -32 or Windows-1252."""
    subset: SameTokens[Name | None] = None
    """The subset of a Hub data set or of a folder, or the sheet of a workbook."""
    split: SameTokens[Name] = "train"
    """The split of a Hub data set or a `save_to_disk` folder."""
    limit: SameTokens[Count | None] = None
    """Read only the first N rows."""
    system: SameTokens[str | SystemByColumn | None] = None
    """A system prompt, which may name columns as `{category}`; or a table of column, values and default."""
    separator: SameTokens[str | None] = None
    """Joins prompt and completion without a chat template. Unset: a newline, unless whitespace is there."""
    train_on: SameTokens[Literal["assistant", "last", "all"]] = "assistant"
    """The targets: every answer, the last answer, or every token."""
    dedupe: SameTokens[bool] = False
    """Drop rows that repeat an earlier row."""
    bad_rows: SameTokens[Literal["error", "skip"]] = "error"
    """Stop at a row that cannot be read or rendered, or skip it and count it."""


class SourceConfig(SourceSettings):
    path: Name
    """As `data.path`."""
    name: Name | None = None
    """The source's name in metrics. Unset: the file's name."""
    weight: Annotated[float, Field(gt=0)] | None = None
    """The source's share of an epoch, relative to the others. Unset on all: every row once."""


class DataConfig(SourceSettings):
    path: SameTokens[Name | None] = None
    """A file, a glob, a folder, a `save_to_disk` folder or a Hub id."""
    sources: SameTokens[list[SourceConfig]] = []
    """Several sources, in place of `path`."""
    eval_size: SameTokens[ShareOrCount] = 0.05
    """The rows to hold out: a share, a count, or 0."""
    eval_path: SameTokens[Name | None] = None
    """Evaluate on this file, and hold nothing out."""
    eval_split: SameTokens[Name] = "test"
    """The split of `eval_path`, where that is a Hub id or a folder."""
    max_length: SameTokens[Annotated[int, Field(ge=2)] | Auto] = "auto"
    """The most tokens in one example. `auto` is 2,048, or the model's limit where that is lower."""
    too_long: SameTokens[Literal["truncate", "drop", "error"]] = "truncate"
    """What happens to a longer example."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (not self.sources):
            raise ValueError('set data.path (as in path = "train.jsonl") or [[data.sources]], and not both')
        return self

    def all_sources(self) -> list[SourceConfig]:
        """The sources, with the keys that they leave at their defaults taken from `[data]`."""
        shared = self.model_dump(include=set(SourceSettings.model_fields))
        own = [source.model_dump(exclude_unset=True) for source in self.sources] or [{"path": self.path}]
        return [SourceConfig.model_validate(shared | keys) for keys in own]


class TrainConfig(Section):
    output_dir: Free[Name] = "runs/default"
    """The run folder. Unset in a file: `runs/` and the file's name."""
    epochs: Annotated[int | float, Field(gt=0)] = 1
    """How many times the training rows are gone through."""
    max_steps: Count | None = None
    """The number of steps. When set, it wins over `epochs`."""
    global_batch_size: Count = 16
    """Rows in one optimizer step, over all processes."""
    gradient_accumulation_steps: Free[Count | Auto] = "auto"
    """The fewest micro-batches in a step, on each process that has rows enough. Never changes the update."""
    micro_batch_tokens: Free[Count | Auto] = "auto"
    """The most tokens in a micro-batch; a longer example runs alone. On a GPU, `auto` times a few sizes."""
    learning_rate: Annotated[float, Field(ge=0)] | None = None
    """The peak rate. Unset: 2e-4 with LoRA, 2e-5 without."""
    schedule: Literal["cosine", "cosine_with_restarts", "linear", "wsd", "constant"] = "cosine"
    """What the rate does after the warmup."""
    warmup: ShareOrCount = 0.05
    """A share of the run, or a count of steps."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Where the decay ends, as a share of the peak."""
    cycles: Count = 2
    """The cycles of `cosine_with_restarts`."""
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The last share of the steps after warmup, over which `wsd` decays."""
    optimizer: Literal["adamw", "adamw_8bit", "paged_adamw", "paged_adamw_8bit", "adafactor", "muon"] = (
        "adamw"
    )
    """Muon takes the hidden matrices and leaves the rest to AdamW."""
    betas: Annotated[tuple[Share, Share], BeforeValidator(_sequence)] = (0.9, 0.999)
    """AdamW's betas."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    """AdamW's epsilon."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Never applied to norms and biases."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    precision: Free[Literal["auto", "bf16", "fp16", "fp32"]] = "auto"
    """For arithmetic and frozen weights. Trainable weights are always fp32."""
    tf32: Free[bool] = True
    """Let CUDA use TF32 for fp32 matrix products."""
    device: Free[Literal["auto", "cuda", "mps", "cpu"]] = "auto"
    """`auto` takes the first of these that is there."""
    gradient_checkpointing: Free[bool | Auto] = "auto"
    """`auto` recomputes only as many layers as memory demands."""
    packing: Free[Literal["auto", "tree", "flat", "padded"]] = "auto"
    """How a micro-batch is laid out. `auto` takes the first that matches the model's own forward pass."""
    compile: Free[bool | Auto] = "auto"
    """Compile the layers. `auto` times both forms where the run is long enough to repay it."""
    sharding: Free[Literal["none", "fsdp"]] = "none"
    """`fsdp` shards weights, gradients and optimizer state over the processes."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    """Fixes the split, the order of the rows, new weights and dropout."""
    init_from: Name | None = None
    """Another run's checkpoint. A new run starts from its weights, with a new optimizer and schedule."""
    time_limit: Free[Duration | None] = None
    """Stop with a checkpoint before this much time has passed, as in `3h50m`."""
    peer_timeout: Free[Duration] = "30m"
    """How long a process waits for one that has gone silent."""


class EvalConfig(Section):
    every: Free[Count | Literal["epoch"]] = "epoch"
    """Steps between evaluations. There is always one at step 0 and one at the end."""
    samples: Free[Annotated[int, Field(ge=0)]] = 3
    """Held-out prompts that are answered and shown at each evaluation."""
    max_new_tokens: Free[Count | Auto] = "auto"
    """The longest generated answer. `auto` is twice the longest reference, from 32 to 512."""
    scores: Free[list[Score]] = []
    """Task scores, from generated answers."""
    score_rows: Free[Count] = 200
    """The most held-out rows that are answered for the scores."""
    patience: Free[Count | None] = None
    """Stop after this many evaluations without a new best loss, and keep the best weights."""


class CheckpointConfig(Section):
    every: Free[Count | Literal["epoch"] | Duration] = "10m"
    """A count of steps, `epoch`, or a duration."""
    keep: Free[Count] = 2
    """How many of the newest checkpoints stay. The best is kept besides."""
    dir: Free[Name | None] = None
    """Where checkpoints go. Unset: `checkpoints/` in the run folder."""


class LogConfig(Section):
    trackers: Free[list[Literal["wandb", "tensorboard", "mlflow"]]] = ["wandb"]
    """metrics.jsonl is written whatever stands here."""
    project: Free[Name] = "looptrain"
    """The tracker's project."""
    run_name: Free[Name | None] = None
    """Unset: the run folder's name."""
    every: Free[Count] = 1
    """Steps between the lines that trackers get."""
    data_text: Free[bool] = True
    """`false` keeps all text from the data out of trackers."""
    artifact: Free[bool] = False
    """Upload `final/` to W&B when training ends."""


class ExportConfig(Section):
    formats: Free[list[ExportFormat]] = []
    """Made in the run folder when training ends."""
    gguf_type: Free[GgufType] = "Q8_0"
    """For `gguf` and `ollama`. The K-quants need `llama-quantize`."""
    ollama_name: Free[Name | None] = None
    """The model's name in Ollama. Unset: the run folder's name."""


class Config(Section):
    """The settings of one run."""

    model: ModelConfig
    lora: LoraConfig | None = None
    data: DataConfig
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    export: ExportConfig = ExportConfig()

    @property
    def learning_rate(self) -> float:
        if self.train.learning_rate is not None:
            return self.train.learning_rate
        return 2e-4 if self.lora else 2e-5

    @model_validator(mode="after")
    def _workable(self) -> Self:
        quantized = self.model.quantization != "none"
        if quantized and self.lora is None:
            raise ValueError(
                "quantized weights cannot be trained: add a [lora] table, or remove model.quantization"
            )
        if self.train.sharding == "fsdp" and quantized:
            raise ValueError(
                "quantized weights cannot be sharded: remove model.quantization or train.sharding"
            )
        if self.train.sharding == "fsdp" and self.train.optimizer != "adamw":
            raise ValueError(f'{self.train.optimizer} cannot be sharded: set train.optimizer = "adamw"')
        if (self.eval.patience or self.eval.scores) and not (self.data.eval_size or self.data.eval_path):
            raise ValueError("eval.patience and eval.scores need held-out rows: set data.eval_size above 0")
        return self
