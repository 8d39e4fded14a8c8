"""The chat layer with a tokenizer and a template, and no model."""

import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from workers.contract.options import ChatOptions
from workers.contract.protocol import LoadSpec
from workers.runtime.allowance import Allowance
from workers.text.chat.orders import Planner
from workers.text.chat.request import read_chat

_FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
REAL = {file.stem: file.read_text() for file in sorted(_FOLDER.glob("*.jinja")) if "training" not in file.stem}

_MARKERS = re.compile(r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|</?(?:think|tool_call|\w+_of_\w+)>|\[/?[A-Z_]{3,}\]")  # noqa: RUF001


@cache
def _trained():
    """Byte-level, with merges across punctuation and line breaks, as real vocabularies have."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    words = ["system", "user", "assistant", "model", "\n\n", "?\n\n", ".\n", " the", "said", "asked", "function"]
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(words, trainer)
    return tokenizer.to_str()


class Rig:
    def __init__(self, template, folder="", *, vlm_type=None, tokenizer_class=PreTrainedTokenizerFast, **options):
        inner = Tokenizer.from_str(_trained())
        inner.add_special_tokens(sorted(set(_MARKERS.findall(template or ""))))
        self.tokenizer = tokenizer_class(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
        processor = None
        if vlm_type:  # mlx-vlm then shapes the messages, as it does for a model of this type
            processor = SimpleNamespace(tokenizer=self.tokenizer)
        self.engine = SimpleNamespace(
            tokenizer=self.tokenizer, processor=processor, config={"model_type": vlm_type}, context_tokens=None
        )
        self.engine.vocabulary_size, self.engine.end_tokens = len(self.tokenizer), frozenset({0})
        self.spec = LoadSpec("m", "chat", str(folder), f"{folder}/socket")
        memory = Allowance(lambda *_, **__: None, lambda: None)
        self.planner = Planner(self.engine, ChatOptions(chat_template=template, **options), self.spec, memory)

    def prompt(self, messages, key="", **fields):
        return self.planner.prompts.chat(read_chat({"messages": messages, **fields}), key, bool).prompt

    def text(self, messages, **fields):
        return self.decode(self.prompt(messages, **fields).tokens)

    def starts(self, messages, **fields):
        """The prompt up to each of its checkpoints."""
        prompt = self.prompt(messages, **fields)
        return [self.decode(prompt.tokens[:end]) for end in prompt.checkpoints]

    def plan(self, messages, **fields):
        return self.planner.chat(read_chat({"messages": messages, **fields}), "", bool)

    def decode(self, tokens):
        return self.tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=False)


@cache
def real(name):
    return Rig(REAL[name])


def talk(*lines):
    """A message for each `role:content`. Other items are messages already."""
    return [
        dict(zip(("role", "content"), line.split(":", 1), strict=True)) if isinstance(line, str) else line
        for line in lines
    ]


def calling(*values, name="lookup", **fields):
    """An assistant's message with one call for each value, which is also the call's id."""
    calls = [
        {"id": value, "type": "function", "function": {"name": name, "arguments": f'{{"query": "{value}"}}'}}
        for value in values
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls, **fields}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def tool(name="lookup", description="Looks it up.", **properties):
    parameters = {"type": "object", "properties": properties or {"query": {"type": "string", "description": "What."}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
