"""The tables of the config file: each setting's type, default and meaning.

docs/config.md is generated from these classes. A method declares its own settings, in its file in methods/.
"""

import pkgutil
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from looptrain.config.fields import (
    Count,
    Duration,
    Free,
    FunctionName,
    MayBeCode,
    MayBePath,
    Name,
    NameOrCallable,
    SameTokens,
    SameWeights,
    Section,
    Share,
    ShareOrCount,
    check_function_name,
    short_name,
)
from looptrain.methods import DEFAULT_METHOD, METHODS

# What a chat template gets from each row.
TEMPLATE_INPUTS = ("messages", "tools", "documents", "add_generation_prompt")
SCORES = (
    "exact_match", "accuracy", "f1", "macro_f1", "token_f1", "rouge_l", "final_number", "valid_json",
    "fields", "tool_call", "tool_valid", "tool_name", "tool_arguments", "tool_invented", "stops", "judge",
)  # fmt: skip


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError('name a text encoding that Python knows, such as "cp1250" or "gbk"') from None
    return name


def _scores(scores: list[str]) -> list[str]:
    # Configs of earlier releases may have own scores with these two names.
    taken = {*SCORES} - {"fields", "judge"}.difference(scores)
    taken |= {"loss", "perplexity", "token_accuracy", "best_loss", "commonest_share"}
    taken |= {"source", "row", "prompt", "reference", "answer", "cut"}  # the other columns of `eval --out`
    taken |= {"ranked_rightly", "agreement", "reward", "cross_entropy"}  # the methods' own metrics
    for score in dict.fromkeys(scores):
        if ":" not in score and score not in SCORES:
            raise ValueError(f'name one of {", ".join(SCORES)}, or your own as "file.py:function"')
        if score not in SCORES:
            if (name := short_name(check_function_name(score))) in taken:
                raise ValueError(
                    f"rename your function {name}, since that name is taken (a lambda is named custom)"
                )
            taken.add(name)
    return scores


def _template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    for name in variables:
        if name in TEMPLATE_INPUTS or not name.isidentifier():
            raise ValueError(f"remove {name}, which is not a variable that a setting can give to a template")
    return variables


def _endpoint(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
        raise ValueError('write it as "https://HOST/v1". A key belongs in an environment variable')
    return url


def _variable_name(name: str) -> str:
    if not (name.isidentifier() and name.isupper()):
        raise ValueError('write the name of an environment variable, such as "MY_API_KEY", and not the key')
    return name


def _sequence(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


Auto = Literal["auto"]
Scores = Annotated[list[NameOrCallable], AfterValidator(_scores)]
Quantization = Literal["none", "nf4", "fp4", "int8"]
# What a method needs of each row: an answer, two answers, an answer that is good or bad, or only a prompt.
RowKind = Literal["answers", "pairs", "labelled", "prompts", "answers_or_prompts"]
ExportFormat = Literal["merged", "gguf", "ollama"]
GgufType = Literal["F16", "Q8_0", "Q4_0", "Q2_K", "Q3_K_M", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"]


class ModelConfig(Section):
    name: SameWeights[MayBePath[Name]]
    """A Hub id, a folder, a .gguf file, `ollama:NAME`, or a finished run."""
    revision: SameWeights[Name | None] = None
    """A branch, tag or commit on the Hub."""
    quantization: Quantization = "none"
    """How bitsandbytes stores the frozen weights. Needs `[lora]`."""
    double_quant: bool = True
    """Quantize the 4-bit scales too."""
    chat_template: SameTokens[MayBePath[Name]] = "auto"
    """`auto` is the model's own; or a .jinja file; or `none` for plain text."""
    template_kwargs: SameTokens[Annotated[dict[str, JsonValue], AfterValidator(_template_variables)]] = {}
    """Variables for the chat template, as in `{ enable_thinking = false }`. A row's own take priority."""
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
    targets: Literal["auto", "all-linear"] | Annotated[list[Name], Field(min_length=1)] = "auto"
    """Module names. `all-linear` is every linear layer but the head; `auto` adds a mixture's `experts`."""
    train_modules: list[Name] = []
    """Modules that are trained in full."""
    dora: bool = False
    """Weight-decomposed LoRA."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank)."""
    adapter: MayBePath[Name | None] = None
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
    """The rows' format. `auto` detects it."""
    columns: SameTokens[dict[str, str]] = {}
    """The columns of the prompt, the completion, the weight and so on, as in `{ prompt = "Q" }`."""
    prompt: SameTokens[str | None] = None
    """The prompt, as a template over the columns, as in `"{question} {options}"`."""
    completion: SameTokens[str | None] = None
    """The answer, as a template over the columns, as in `"It is {correct}."`."""
    fields: SameTokens[list[Name]] = []
    """The answer is a JSON object of these columns, with numbers as numbers and empty cells as null."""
    transform: SameTokens[MayBeCode[FunctionName | None]] = None
    """Your function from a row to a row, a list of rows or None, as in `prep.py:rows`."""
    encoding: SameTokens[Annotated[Name, AfterValidator(_text_encoding)] | None] = None
    """The encoding of text files, such as `cp1250` or `gbk`. Unset: it is detected."""
    header: SameTokens[Count | Literal["auto", "none"]] = "auto"
    """The line of a table's header, counted from 1; lines above it are not read. `none`: there is none."""
    subset: SameTokens[Name | None] = None
    """The subset of a Hub data set or of a folder, or the sheet of a workbook (`*` is all sheets)."""
    split: SameTokens[Name] = "train"
    """The split of a Hub data set, a folder or a JSON file."""
    revision: SameTokens[Name | None] = None
    """A branch, tag or commit of a Hub data set. A run stays on the commit that it began with."""
    limit: SameTokens[Count | None] = None
    """Use only the first N rows."""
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
    split_by: SameTokens[Name | None] = None
    """Keeps related rows in one split: a column, or `prompt` for the first question. Unset: the prompt."""
    fetch_urls: SameTokens[bool] = False
    """Download the images that rows name by an http or https address."""
    workers: Free[Count | Auto] = "auto"
    """The processes that tokenize. `auto` is one per core, up to eight. Never changes the tokens."""


class SourceConfig(SourceSettings):
    path: MayBePath[Name]
    """As `data.path`."""
    name: Name | None = None
    """The source's name in metrics. Unset: the file's name."""
    weight: Annotated[float, Field(gt=0, le=1e12)] | None = None
    """The source's relative share of an epoch, up to 1e12. Unset on all: every row once."""


class DataConfig(SourceSettings):
    path: SameTokens[MayBePath[Name | None]] = None
    """A file, a glob, a folder, a `save_to_disk` folder or a Hub id."""
    sources: SameTokens[list[SourceConfig]] = []
    """Several sources, in place of `path`."""
    eval_size: SameTokens[ShareOrCount] = 0.05
    """The rows to hold out: a share, a count, or 0. The default grows, so that each class has a row."""
    eval_path: SameTokens[MayBePath[Name | None]] = None
    """Evaluate on this file, and hold nothing out."""
    eval_split: SameTokens[Name] = "test"
    """The split of `eval_path`, where that is a Hub id or a folder."""
    max_length: SameTokens[Annotated[int, Field(ge=2)] | Auto] = "auto"
    """The most tokens in one example. `auto` fits the longest row, up to the model's limit."""
    too_long: SameTokens[Literal["auto", "truncate", "drop", "error"]] = "auto"
    """What happens to a longer row. `auto` cuts it at a `max_length` that you set, and else stops the run."""

    def all_sources(self) -> list[SourceConfig]:
        """The sources, with the keys that they leave at their defaults taken from `[data]`."""
        shared = self.model_dump(include=set(SourceSettings.model_fields))
        own = [source.model_dump(exclude_unset=True) for source in self.sources]
        own = [{"path": self.path}] if self.path else own
        return [SourceConfig.model_validate(shared | keys) for keys in own]


class ImagesConfig(Section):
    max_tokens: Count | Auto = "auto"
    """The most tokens for one image. `auto` follows the images' sizes, and enlarges none into more tiles."""
    train_tower: bool = False
    """Train the image encoder and its projector too. Each image is then encoded again in every step."""
    rows_together: Count | Auto = "auto"
    """Rows of one image that stay together, to share its tokens. `auto` is a quarter of a step: 2 to 8."""
    cache_gb: Free[Annotated[float, Field(ge=0, le=1e9)]] = 20
    """The most disk space for encoded images, over all runs. At most half of the free space is taken."""


class TrainConfig(Section):
    output_dir: Free[Name] = "runs/default"
    """The run folder. Unset in a file: `runs/` and the file's name."""
    epochs: Annotated[int | float, Field(gt=0)] = 1
    """The number of passes over the training rows."""
    max_steps: Count | None = None
    """The number of steps. If set, it overrides `epochs`."""
    global_batch_size: Count = 16
    """Rows in one optimizer step, over all processes."""
    gradient_accumulation_steps: Free[Count | Auto] = "auto"
    """The fewest micro-batches in a step, on each process that has enough rows. Never changes the update."""
    micro_batch_tokens: Free[Count | Auto] = "auto"
    """The most tokens in a micro-batch; a longer example runs alone. On a GPU, `auto` times a few sizes."""
    learning_rate: Annotated[float, Field(ge=0)] | Auto | None = None
    """The peak rate. `auto` sets it from the model's width and the method. Unset: the method's default."""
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
    router_loss_weight: Annotated[float, Field(ge=0)] | None = None
    """The weight of a mixture's balancing loss. Unset: the model's own, if its config turns that loss on."""
    precision: Free[Literal["auto", "bf16", "fp16", "fp32"]] = "auto"
    """For arithmetic and frozen weights. Trainable weights are always fp32."""
    tf32: Free[bool] = True
    """Let CUDA use TF32 for fp32 matrix products."""
    device: Free[Literal["auto", "cuda", "mps", "cpu"]] = "auto"
    """`auto` takes the first of these that is available."""
    gradient_checkpointing: Free[bool | Auto] = "auto"
    """`auto` turns it on for only as many layers as memory demands."""
    tiling: Free[bool | Auto] = "auto"
    """Run the MLPs and norms on a part of the row at a time. `auto`: if checkpointing is not enough."""
    offload: Free[bool | Auto] = "auto"
    """Keep the layers' inputs in host memory, with checkpointing and tiling. `auto`: if those fall short."""
    offload_weights: Free[bool | Auto] = "auto"
    """Keep the layers' frozen weights in host memory. `auto`: if the model fits in no other way."""
    packing: Free[Literal["auto", "tree", "flat", "padded"]] = "auto"
    """How a micro-batch is laid out. `auto` takes the first that matches the model's own forward pass."""
    compile: Free[bool | Auto] = "auto"
    """Compile the layers. `auto` times both forms where the run is long enough to repay it."""
    sharding: Free[Literal["auto", "none", "fsdp"]] = "auto"
    """`fsdp` shards weights, gradients and optimizer state over the processes. `auto`: if memory demands."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    """Fixes the split, the order of the rows, new weights and dropout."""
    init_from: MayBePath[Name | None] = None
    """Another run's checkpoint. A new run starts from its weights, with a new optimizer and schedule."""
    callbacks: Free[MayBeCode[list[FunctionName]]] = []
    """Your functions, which get each line of metrics.jsonl. Returning True ends the run with a result."""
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
    """The longest answer. `auto` is twice the longest reference: 32 to 512, and in `eval` at least 512."""
    scores: Free[MayBeCode[Scores]] = []
    """Scores of generated answers: built-in ones, or yours as `file.py:function`."""
    score_rows: Free[Count] = 200
    """The most held-out rows that are answered for the scores."""
    classes: Free[bool | Auto] = "auto"
    """Answer by scoring each trained answer as a class. `auto`: if they are short, and nearly all repeat."""
    forgetting: Free[MayBePath[bool | Name]] = False
    """Measure the change on general text: `true` for the base's own answers, or the path of a file."""
    patience: Free[Count | None] = None
    """Stop after this many evaluations without a new best loss or reward, and keep the best weights."""


class JudgeConfig(Section):
    url: Free[Annotated[Name, AfterValidator(_endpoint)]]
    """An endpoint with OpenAI's chat API, as in `http://localhost:8080/v1`. It gets prompts and answers."""
    model: Free[Name]
    """The judge's name at that endpoint."""
    rubric: Free[Name]
    """What to grade, as in `"Is it courteous?"`."""
    key_variable: Free[Annotated[Name, AfterValidator(_variable_name)] | None] = None
    """The environment variable with the key. Unset: `OPENAI_API_KEY`, for OpenAI and localhost only."""
    concurrency: Free[Annotated[int, Field(ge=1, le=256)]] = 8
    """The most requests at once."""
    timeout: Free[Annotated[float, Field(gt=0, le=3600)]] = 120
    """The seconds to wait for a reply, before the request is sent again."""


class CheckpointConfig(Section):
    every: Free[Count | Literal["epoch"] | Duration] = "10m"
    """A count of steps, `epoch`, or a duration."""
    keep: Free[Count] = 2
    """How many of the newest checkpoints stay. The best one is kept too."""
    dir: Free[Name | None] = None
    """Where checkpoints go. Unset: `checkpoints/` in the run folder."""


class LogConfig(Section):
    trackers: Free[list[Literal["wandb", "tensorboard", "mlflow"]]] = ["wandb"]
    """Where metrics are sent. metrics.jsonl is always written too."""
    project: Free[Name] = "looptrain"
    """The tracker's project."""
    run_name: Free[Name | None] = None
    """Unset: the run folder's name."""
    every: Free[Count] = 1
    """Steps between the lines that trackers get."""
    data_text: Free[bool] = False
    """`true` also sends text from the data to trackers: samples, the system prompt and the console."""
    artifact: Free[bool] = False
    """Upload `final/` to W&B when training ends."""


class ExportConfig(Section):
    formats: Free[list[ExportFormat]] = []
    """The exports to write into the run folder when training ends."""
    gguf_type: Free[GgufType] = "Q8_0"
    """For `gguf` and `ollama`. Most K-quants need `llama-quantize`."""
    ollama_name: Free[Name | None] = None
    """The model's name in Ollama. Unset: the run folder's name."""
    allow_worse: Free[bool] = False
    """Export even if the verdict is `worse`."""


class MethodConfig(Section):
    """The `[method]` table of plain supervised tuning. Every other method's `Settings` extends it.

    The properties describe the method to code that runs before it is built, such as reading the data.
    """

    name: MayBeCode[NameOrCallable] = DEFAULT_METHOD
    """The training method: a built-in one, or your own as `file.py:name`."""

    # A supervised run is compared with the base model, and may use dropout. Any other run is compared with
    # the weights that it started from.
    is_supervised: ClassVar[bool] = True
    learning_rate_share: ClassVar[float] = 1.0  # its usual rate, as a share of supervised tuning's
    cost_per_token: ClassVar[float] = 1.0  # its arithmetic, as a multiple of supervised tuning's

    @property
    def row_kind(self) -> RowKind:
        return "answers"

    @property
    def sampled_tokens(self) -> int:
        """The longest answer that the method samples in training, or 0 if it samples none."""
        return 0

    @property
    def answers_per_row(self) -> int:
        return 1

    @property
    def is_agent(self) -> bool:
        """Whether an answer is an episode, with tools or an environment."""
        return False

    @property
    def has_environment(self) -> bool:
        """Whether a user's object adds a task to each prompt. The run then needs no rows."""
        return False

    @property
    def learns_answers(self) -> bool:
        """Whether it teaches the rows' own answers. Generated answers are then scored against those."""
        return self.row_kind == "answers" and not self.sampled_tokens

    def check(self, config: "Config") -> None:
        """Raise ValueError if another table has a setting that this method cannot honour."""


class UncheckedMethodConfig(MethodConfig):
    """The table of a user's own method. Reading a config runs no user's code, so it is checked later."""

    model_config = ConfigDict(extra="allow")
    _row_kind: RowKind = "answers"

    @property
    def row_kind(self) -> RowKind:
        return self._row_kind

    def remember_row_kind(self, kind: RowKind) -> None:
        """Take the kind of row from a stored run, so that its rows can be read without the method's code."""
        self._row_kind = kind


def method_config_class(name: Any) -> type[MethodConfig]:
    """The class that checks the `[method]` table with this name. Built-in methods are imported on demand."""
    if name == DEFAULT_METHOD:  # so that the usual config is checked without waiting for torch
        return MethodConfig
    if isinstance(name, str) and name in METHODS:
        settings: type[MethodConfig] = pkgutil.resolve_name(METHODS[name]).Settings
        return settings
    return UncheckedMethodConfig


class Config(Section):
    """The settings of one run."""

    model: ModelConfig
    lora: LoraConfig | None = None
    data: DataConfig
    images: ImagesConfig = ImagesConfig()
    method: SerializeAsAny[MethodConfig] = MethodConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    judge: JudgeConfig | None = None
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    export: ExportConfig = ExportConfig()

    @property
    def starting_point(self) -> str | None:
        """Internal. The checkpoint or adapter that the run starts from, where that is not just the base."""
        return self.train.init_from or (self.lora.adapter if self.lora else None)

    @property
    def uses_judge(self) -> bool:
        return "judge" in (*self.eval.scores, *getattr(self.method, "rewards", ()))

    @property
    def learning_rate(self) -> float | Auto:
        if self.train.learning_rate is not None:
            return self.train.learning_rate
        return round((2e-4 if self.lora else 2e-5) * self.method.learning_rate_share, 12)

    @field_validator("method", mode="before")
    @classmethod
    def _as_the_methods_settings(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        given = {key: value for key, value in table.items() if value is not None}
        name = given.get("name", DEFAULT_METHOD)
        if isinstance(name, str) and name not in METHODS and ":" not in name:
            raise ValueError(
                f"method.name = {name!r} is not valid: name one of {', '.join(METHODS)}, or your own as "
                '"file.py:name"'
            )
        return method_config_class(name).model_validate(given)

    @model_validator(mode="after")
    def _workable(self) -> Self:
        origins = bool(self.data.path) + bool(self.data.sources)
        if origins > 1 or not (origins or self.method.has_environment):
            raise ValueError('set data.path (as in path = "train.jsonl") or [[data.sources]], and not both')
        quantized = self.model.quantization != "none"
        if quantized and self.lora is None:
            raise ValueError(
                "quantized weights cannot be trained: add a [lora] table, or remove model.quantization"
            )
        if self.train.offload_weights is True and self.lora is None:
            raise ValueError(
                "only frozen weights can be offloaded: add [lora], or remove train.offload_weights"
            )
        if self.train.offload is True and self.train.gradient_checkpointing is False:
            raise ValueError(
                "train.offload needs gradient checkpointing: remove train.gradient_checkpointing"
            )
        if self.train.sharding == "fsdp" and self.train.optimizer != "adamw":
            raise ValueError(f'{self.train.optimizer} cannot be sharded: set train.optimizer = "adamw"')
        if (self.eval.patience or self.eval.scores) and not (self.data.eval_size or self.data.eval_path):
            raise ValueError("eval.patience and eval.scores need held-out rows: set data.eval_size above 0")
        if self.uses_judge and self.judge is None:
            raise ValueError("the score `judge` needs a [judge] table, with url, model and rubric")
        self.method.check(self)
        return self
