"""Every setting, with its type, default and meaning. docs/config.md is generated from this file."""

import re
from enum import Enum
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)

from looptrain.user_code import name_for

_DURATION = re.compile(r"(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m)?(?:(\d+(?:\.\d+)?)s)?")
# What a chat template gets from each row.
TEMPLATE_INPUTS = ("messages", "tools", "documents", "add_generation_prompt")
SCORES: tuple[str, ...] = (
    "exact_match",
    "accuracy",
    "f1",
    "macro_f1",
    "token_f1",
    "rouge_l",
    "final_number",
    "valid_json",
)
SCORES += ("tool_call", "tool_valid", "tool_name", "tool_arguments", "tool_invented", "stops")
REWARDS = ("final_number", "exact_match", "accuracy", "token_f1", "valid_json", "tool_call", "stops")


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


def _callable_by_name(value: Any) -> Any:
    return name_for(value) if callable(value) else value


def _function_name(name: str) -> str:
    origin, _, function = name.rpartition(":")
    if not origin or not function.isidentifier():
        raise ValueError('name a function as "file.py:function" or "module:function"')
    return name


def score_name(score: str) -> str:
    """What a score is logged as: `short` for `mine.py:short`."""
    return score.rpartition(":")[2]


def _scores(scores: list[str]) -> list[str]:
    taken = {*SCORES, "loss", "perplexity", "token_accuracy", "best_loss", "commonest_share"}
    taken |= {"source", "row", "prompt", "reference", "answer", "cut"}  # the other columns of `eval --out`
    taken |= {"ranked_rightly", "agreement", "reward"}  # the methods' own figures
    for score in dict.fromkeys(scores):
        if ":" not in score and score not in SCORES:
            raise ValueError(f'name one of {", ".join(SCORES)}, or your own as "file.py:function"')
        if score not in SCORES:
            if (name := score_name(_function_name(score))) in taken:
                raise ValueError(
                    f"rename your function {name}, since that name is taken (a lambda is named custom)"
                )
            taken.add(name)
    return scores


def _rewards(rewards: list[str]) -> list[str]:
    for reward in rewards:
        if ":" not in reward and reward not in REWARDS:
            raise ValueError(f'name one of {", ".join(REWARDS)}, or your own as "file.py:function"')
    names = [score_name(_function_name(each) if ":" in each else each) for each in rewards]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two rewards are named {repeated[0]}: rename one (a lambda is named custom)")
    return rewards


def _template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    for name in variables:
        if name in TEMPLATE_INPUTS or not name.isidentifier():
            raise ValueError(f"remove {name}, which is not a variable that a setting can give to a template")
    return variables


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
FunctionName = Annotated[str, BeforeValidator(_callable_by_name), AfterValidator(_function_name)]
Scores = Annotated[list[Annotated[str, BeforeValidator(_callable_by_name)]], AfterValidator(_scores)]
Rewards = Annotated[list[Annotated[str, BeforeValidator(_callable_by_name)]], AfterValidator(_rewards)]
ShareOrCount = Annotated[int | float, Field(ge=0), AfterValidator(_share_or_count)]
ExportFormat = Literal["merged", "gguf", "ollama"]
GgufType = Literal["F16", "Q8_0", "Q4_0", "Q2_K", "Q3_K_M", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelConfig(Section):
    name: SameWeights[Name]
    """A Hub id, a folder, a .gguf file, `ollama:NAME`, or [a finished run](methods.md#stages)."""
    revision: SameWeights[Name | None] = None
    """A branch, tag or commit on the Hub."""
    quantization: Literal["none", "nf4", "fp4", "int8"] = "none"
    """How bitsandbytes stores the frozen weights. Needs `[lora]`."""
    double_quant: bool = True
    """Quantize the 4-bit scales too."""
    chat_template: SameTokens[Name] = "auto"
    """`auto` is the model's own; or a .jinja file; or `none` for plain text."""
    template_kwargs: SameTokens[Annotated[dict[str, JsonValue], AfterValidator(_template_variables)]] = {}
    """Variables for the chat template, as in `{ enable_thinking = false }`. A row's own win over these."""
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
    prompt: SameTokens[str | None] = None
    """The prompt, as a template over the columns, as in `"{question} {options}"`."""
    completion: SameTokens[str | None] = None
    """The answer, as a template over the columns, as in `"It is {correct}."`."""
    transform: SameTokens[FunctionName | None] = None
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
    """A column whose values stay on one side, or `prompt` for the first question. Unset: the whole prompt."""
    workers: Free[Count | Auto] = "auto"
    """The processes that tokenize. `auto` is one a core, up to eight. Never changes the tokens."""


class SourceConfig(SourceSettings):
    path: Name
    """As `data.path`."""
    name: Name | None = None
    """The source's name in metrics. Unset: the file's name."""
    weight: Annotated[float, Field(gt=0, le=1e12)] | None = None
    """The source's relative share of an epoch, up to 1e12. Unset on all: every row once."""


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
    """The most tokens in one example. `auto` fits the longest row, up to the model's limit."""
    too_long: SameTokens[Literal["auto", "truncate", "drop", "error"]] = "auto"
    """What happens to a longer row. `auto` cuts it at a `max_length` that you set, and else stops the run."""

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
    learning_rate: Annotated[float, Field(ge=0)] | Auto | None = None
    """The peak rate. `auto` chooses it by short trials. Unset: [by the method](learning-rate.md)."""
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
    """The longest answer. `auto` is twice the longest reference: 32 to 512, and in `eval` at least 512."""
    scores: Free[Scores] = []
    """Scores of generated answers: [built-in ones](evaluation.md#scores), or yours as `file.py:function`."""
    score_rows: Free[Count] = 200
    """The most held-out rows that are answered for the scores."""
    forgetting: Free[bool | Name] = False
    """Measure the change on general text: `true` for the base's own answers, or the path of a file."""
    patience: Free[Count | None] = None
    """Stop after this many evaluations without a new best loss or reward, and keep the best weights."""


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
    data_text: Free[bool] = False
    """`true` also sends text from the data to trackers: samples, the system prompt and the console."""
    artifact: Free[bool] = False
    """Upload `final/` to W&B when training ends."""


class ExportConfig(Section):
    formats: Free[list[ExportFormat]] = []
    """Made in the run folder when training ends."""
    gguf_type: Free[GgufType] = "Q8_0"
    """For `gguf` and `ollama`. The K-quants need `llama-quantize`."""
    ollama_name: Free[Name | None] = None
    """The model's name in Ollama. Unset: the run folder's name."""
    allow_worse: Free[bool] = False
    """Make `formats` even where the verdict is `worse`."""


MethodName = Literal["sft", "dpo", "ipo", "simpo", "orpo", "kto", "distill", "grpo"]
# What a method needs of each row: an answer, two answers, an answer that is good or bad, or only a prompt.
RowKind = Literal["answers", "pairs", "labelled", "prompts", "answers_or_prompts"]
_SAMPLING = {"temperature": 1.0, "max_new_tokens": 512}
# The keys that each method takes, with their defaults.
METHOD_KEYS: dict[str, dict[str, Any]] = {
    "sft": {},
    "dpo": {"beta": 0.1},
    "ipo": {"beta": 0.1},
    "simpo": {"beta": 2.0, "gamma": 1.0},
    "orpo": {"beta": 0.1},
    "kto": {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
    "distill": {"teacher": None, "teacher_quantization": "none", "divergence": "forward_kl", "on_policy": 0.0}
    | _SAMPLING,
    "grpo": {"rewards": None, "reward_weights": None, "group_size": 8, "beta": 0.0, "weighting": "advantage"}
    | _SAMPLING,
}
_RATE_SHARES = {"sft": 1.0, "distill": 1.0, "orpo": 0.5}  # of the supervised rate; the others take a tenth


class MethodConfig(Section):
    name: MethodName = "sft"
    """What is learnt from the rows: see [Methods](methods.md)."""
    beta: Annotated[float, Field(ge=0)] | None = None
    """The preference methods' scale: 0.1 if unset, and 2 in `simpo`. In `grpo`, a KL term's weight, or 0."""
    gamma: Annotated[float, Field(ge=0)] | None = None
    """`simpo`: the margin by which the chosen answer should win. Unset: 1."""
    desirable_weight: Annotated[float, Field(gt=0)] | None = None
    """`kto`: the weight of a good answer. Unset: 1."""
    undesirable_weight: Annotated[float, Field(gt=0)] | None = None
    """`kto`: the weight of a bad answer. Unset: 1."""
    teacher: SameWeights[Name | None] = None
    """`distill`: a model with the same tokenizer, named as in `model.name`."""
    teacher_quantization: Literal["none", "nf4", "fp4", "int8"] | None = None
    """`distill`: how the teacher's weights are stored. Unset: `none`."""
    divergence: Literal["forward_kl", "reverse_kl", "jensen_shannon"] | None = None
    """`distill`: the loss. Unset: `forward_kl`."""
    on_policy: Annotated[float, Field(ge=0, le=1)] | None = None
    """`distill`: the share of rows that the student answers itself. Unset: 0."""
    rewards: Free[Rewards | None] = None
    """`grpo`: [built-in rewards](methods.md#rewards), or yours as `file.py:function`."""
    reward_weights: Free[list[float] | None] = None
    """`grpo`: a weight for each reward. Unset: all 1."""
    group_size: Annotated[int, Field(ge=2, le=1024)] | None = None
    """`grpo`: the answers that are sampled for each prompt, up to 1,024. Unset: 8."""
    weighting: Literal["advantage", "rejection"] | None = None
    """`grpo`: `rejection` trains only each group's best answers. Unset: `advantage`."""
    temperature: Annotated[float, Field(gt=0)] | None = None
    """`distill` and `grpo`: divides the logits, in sampling and in the loss. Unset: 1."""
    max_new_tokens: Count | None = None
    """`distill` and `grpo`: the longest sampled answer. Unset: 512."""

    @model_validator(mode="before")
    @classmethod
    def _with_the_methods_defaults(cls, table: Any) -> Any:
        name = table.get("name", "sft") if isinstance(table, dict) else None
        if not isinstance(name, str) or name not in METHOD_KEYS:
            return table
        given = {key: value for key, value in table.items() if value is not None}
        for key in given.keys() - METHOD_KEYS[name].keys():
            if owners := [other for other, keys in METHOD_KEYS.items() if key in keys]:
                raise ValueError(
                    f"method.{key} belongs to {', '.join(owners)}, and method.name is {name}. "
                    "Remove it, or name that method"
                )
        return METHOD_KEYS[name] | given

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.name == "distill" and not self.teacher:
            raise ValueError("distill needs method.teacher: name a larger model with the same tokenizer")
        if self.name == "grpo" and not self.rewards:
            raise ValueError('grpo needs method.rewards, as in ["final_number"] or ["mine.py:reward"]')
        if self.reward_weights and len(self.reward_weights) != len(self.rewards or ()):
            raise ValueError("give method.reward_weights one number for each of method.rewards")
        if self.beta == 0 and self.name != "grpo":
            raise ValueError(f"{self.name} needs a method.beta above 0")
        return self

    @property
    def row_kind(self) -> RowKind:
        kinds: dict[str, RowKind] = {
            "sft": "answers",
            "distill": "answers_or_prompts" if self.on_policy == 1 else "answers",
            "kto": "labelled",
            "grpo": "prompts",
        }
        return kinds.get(self.name, "pairs")

    @property
    def samples_answers(self) -> bool:
        return self.name == "grpo" or bool(self.on_policy)

    @property
    def rate_share(self) -> float:
        """Its usual learning rate, as a share of supervised tuning's."""
        return _RATE_SHARES.get(self.name, 0.1)


class Config(Section):
    """The settings of one run."""

    model: ModelConfig
    lora: LoraConfig | None = None
    data: DataConfig
    method: MethodConfig = MethodConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    export: ExportConfig = ExportConfig()

    @property
    def starting_point(self) -> str | None:
        """Internal. The checkpoint or adapter that the run starts from, where that is not just the base."""
        return self.train.init_from or (self.lora.adapter if self.lora else None)

    @property
    def learning_rate(self) -> float | Auto:
        if self.train.learning_rate is not None:
            return self.train.learning_rate
        return round((2e-4 if self.lora else 2e-5) * self.method.rate_share, 12)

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
        if self.method.name == "grpo" and self.eval.scores:
            raise ValueError(
                "grpo measures its rewards in place of eval.scores: list those in method.rewards"
            )
        only_in_sft = {
            "lora.dropout": self.lora and self.lora.dropout,
            "train.router_loss_weight": self.train.router_loss_weight,
            'data.train_on = "all"': self.method.name not in ("sft", "distill")
            and any(source.train_on == "all" for source in self.data.all_sources()),
        }
        for setting, is_set in only_in_sft.items():
            if is_set and self.method.name != "sft":
                raise ValueError(f"{setting} does not go with the method {self.method.name}: remove it")
        return self
