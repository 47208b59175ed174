"""A tiny random model that calls tools, and episodes whose answers a test writes."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from looptrain.data.formats.records import ChatRecord
from looptrain.data.render.preamble import saved_template
from looptrain.data.render.template import Template
from looptrain.rollouts.episodes import Episode
from looptrain.rollouts.sampling import Rollout
from looptrain.rollouts.tools import AgentSettings, Toolbox
from looptrain.rollouts.turns import TurnFormat
from tests.methods.cases import EXACT
from tests.runs import settings
from tests.tiny import TEMPLATE, make_model, make_tokenizer, write_jsonl

KIT = Path(__file__).with_name("kit.py")
DROPS_REASONING = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
TEMPLATES = {"appends": TEMPLATE, "drops reasoning": DROPS_REASONING}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# Each is one token that the tokenizer itself never gives, so tokenizing an answer again would show.
PHRASES = [
    call("double", n=2),
    call("add", n=1),
    call("add", n=3),
    call("guess", number=4),
    "<think>hm</think>",
    "ok",
]


def save_caller(folder, template=TEMPLATE, architecture="llama"):
    """It says little else than PHRASES, and then stops."""
    spec = json.loads(make_tokenizer().backend_tokenizer.to_str())
    vocabulary, as_bytes = spec["model"]["vocab"], pre_tokenizers.ByteLevel(False, use_regex=False)
    first = len(vocabulary)
    vocabulary |= {as_bytes.pre_tokenize_str(text)[0][0]: at for at, text in enumerate(PHRASES, first)}
    backend = Tokenizer.from_str(json.dumps(spec))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
    )
    model = make_model(architecture, max_position_embeddings=2048, tie_word_embeddings=False)
    with torch.no_grad():  # one feature is large in every token, and so acts as a bias of the head
        model.get_input_embeddings().weight[:, 0] = 12
        head = model.get_output_embeddings().weight
        head[:, 0], head[first : len(vocabulary), 0], head[2, 0], head[:2, 0] = 0, 1.5, 1.65, -3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def agent_run(model, folder, *changes):
    rows = [
        {"prompt": [{"role": "user", "content": f"Task {at}."}], "number": at, "journal": f"{folder}.journal"}
        for at in range(12)
    ]
    method = {
        "method.name": "grpo",
        "method.tools": [f"{KIT}:double"],
        "method.environment": f"{KIT}:Counter",
        "method.rewards": [f"{KIT}:noted"],
        "method.group_size": 3,
        "method.max_turns": 3,
        "method.max_new_tokens": 300,
        "train.global_batch_size": 3,
        "data.eval_size": 2,
    }
    return settings(model, write_jsonl(Path(f"{folder}.jsonl"), rows), folder, EXACT, method, *changes)


def journal(config, step):
    """Each episode of the step: its prompt, its messages, its ids and its reward."""
    folder = Path(config.train.output_dir)
    files = sorted(folder.parent.glob(f"{folder.name}.journal-{step - 1}-*"))
    return [line for file in files for line in json.loads(file.read_text())]


class Scripted:
    """Plays episodes without a model, under the template that a run would save."""

    def __init__(self, tokenizer=None, **keys):
        self.tokenizer = tokenizer = tokenizer or make_tokenizer()
        self.template = Template(tokenizer)
        self.stop_ids = tokenizer.convert_tokens_to_ids(self.template.stops)
        self.toolbox = Toolbox(AgentSettings(**keys))
        tokenizer.chat_template = saved_template(tokenizer, {}, 1, tools=self.toolbox.schemas)
        self.turns = TurnFormat(tokenizer, {}, [])

    def begin(self, max_tokens=5000):
        environment = self.toolbox.take_environment()
        task = environment.reset({}) if environment else ""
        chat = ChatRecord([{"role": "user", "content": "Go."}])
        episode = Episode(self.toolbox, self.turns, chat, environment, task)
        episode.begin(
            SimpleNamespace(stop_ids=self.stop_ids, token_budget=lambda _, limit: limit), max_tokens, ()
        )
        return episode

    def add(self, episode, text, end="<|im_end|>"):
        tokens = self.tokenizer.encode(text + end, add_special_tokens=False)
        episode.add(Rollout(tokens, [0.0] * len(tokens)))

    def answer(self, episode, text, end="<|im_end|>"):
        """Returns the next request, if there is one."""
        self.add(episode, text, end)
        return episode.next_request()

    def play(self, *texts, max_tokens=5000):
        episode = self.begin(max_tokens)
        for text in texts:
            self.answer(episode, text)
        return episode
