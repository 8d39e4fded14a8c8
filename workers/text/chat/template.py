"""A model's chat template: what it can take, which markers it uses, and the prompt that it makes."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from workers.contract.options import TextOptions
from workers.contract.protocol import LoadSpec
from workers.runtime.errors import WorkerError
from workers.text.chat import upstream
from workers.text.chat.conversation import Abilities, Turn
from workers.text.chat.markup import HARMONY, HARMONY_TOKENS, TAUGHT, THOUGHTS, WRAPPERS, Edges, Markup
from workers.text.chat.request import ChatRequest
from workers.text.chat.vocabulary import Vocabulary
from workers.text.engine.interface import Engine

# Put into a message to find its place in the prompt. It is made of private-use characters, so no text has it.
MARK = "\U000f0a11\U000f0a12"
_TRANSCRIPT_ROLES = {"system": "ASSISTANT's RULE: ", "user": "USER: ", "assistant": "ASSISTANT: ", "stop": "\n"}


class Template:
    def __init__(self, engine: Engine, vocabulary: Vocabulary, options: TextOptions, spec: LoadSpec) -> None:
        tokenizer, self._processor = engine.tokenizer, engine.processor
        if options.chat_template is not None:
            for holder in filter(lambda each: each is not None, (tokenizer, self._processor)):
                holder.chat_template = options.chat_template
        source = getattr(self._processor, "chat_template", None) or tokenizer.chat_template or ""
        self._source = "\n".join(source.values()) if isinstance(source, dict) else str(source)
        settings = upstream.settings(tokenizer, spec.path)
        self._thinking_variable, in_code = upstream.thinking_variable(tokenizer)

        header_edges: Edges = {}
        self._is_transcript, self._start_token = False, tokenizer.bos_token or ""
        self._render: upstream.Render = partial(tokenizer.apply_chat_template, tokenize=False)
        if coded := settings.get("chat_template_type"):
            header_edges = upstream.header_edges(coded)
            if options.chat_template is None and ("chat_template_type" in tokenizer.init_kwargs or not source):
                self._render = upstream.coded_template(coded)
        elif self._processor is not None:
            self._render = partial(upstream.render_with_media, self._processor, engine.config)
        elif not source and not in_code:
            self._render, self._is_transcript = _transcript, True

        added = vocabulary.added
        if all(token in added for token in HARMONY_TOKENS):
            self.markup = Markup(HARMONY, {})
        else:
            vlm_processor = (self._processor or tokenizer) if spec.kind == "vlm" else None
            calls = upstream.call_format(self._source, added, settings.get("tool_parser_type"), vlm_processor)
            markers = engine.config.get("thinking_start_token"), engine.config.get("thinking_end_token")
            declared = {str(markers[0]): str(markers[1])} if all(markers) else {}
            thoughts = {start: end for start, end in THOUGHTS.items() if self._knows(start, added)} | declared
            wrappers = tuple(marker for marker in WRAPPERS if self._knows(marker, added))
            thoughts = thoughts or {"<think>": "</think>"}
            own = tuple(start for start, end in thoughts.items() if end in self._source or in_code or coded)
            self.markup = Markup(calls or TAUGHT, thoughts, wrappers, header_edges, own)
        self._kind, self._arguments = spec.kind, options.chat_template_args
        self._can_think = any(self._knows(start, added) for start in self.markup.thoughts)
        self._defaults = {"enable_thinking": self._can_think and spec.kind == "chat", **self._arguments}

    def markup_for(self, request: ChatRequest) -> Markup:
        """A request may name the markers of a model whose own aren't recognised."""
        markup = self.markup
        if markup.is_harmony:
            return markup
        if request.tool_parser:
            markup = dataclasses.replace(markup, calls=upstream.named_call_format(request.tool_parser, self._kind))
        if request.thinking_start_token or request.thinking_end_token:
            start = request.thinking_start_token or next(iter(markup.thoughts))
            thoughts = {start: request.thinking_end_token or markup.thoughts.get(start, markup.thought_end)}
            markup = dataclasses.replace(markup, thoughts=thoughts, own_thoughts=(start,))
        return markup

    def variables_for(self, request: ChatRequest) -> dict[str, Any]:
        """A `reasoning` object that names no effort turns thinking on, unless the model's entry turns it off."""
        hint = {"enable_thinking": self._can_think} if request.reasoning else {}
        roles = {"role_mapping": request.role_mapping} if self._is_transcript else {}
        return self._defaults | hint | self._arguments | request.template_variables | roles

    def _knows(self, marker: str, added: Mapping[str, int]) -> bool:
        first_token = marker[: marker.find(">") + 1] or marker
        return first_token in added or marker in self._source

    @cached_property
    def abilities(self) -> Abilities:
        """Found by trying. Some templates fail on a late system message, some drop it, and some move it to the top."""

        def keeps(*roles: str) -> bool:
            turns = [{"role": role, "content": f"{MARK}{at}"} for at, role in enumerate(roles)]
            try:
                prompt = self.render(turns, self._defaults)
                places = [prompt.index(turn["content"]) for turn in turns]
            except (WorkerError, ValueError):
                return False
            return places == sorted(places)

        return Abilities(
            system=keeps("system", "user"),
            late_system=keeps("system", "system", "user", "system", "assistant", "system", "user", "system"),
            repeated_role=keeps("user", "user", "assistant", "assistant", "user"),
        )

    def render(self, turns: Sequence[Turn], variables: Mapping[str, Any], opens_answer: bool = True) -> str:
        named = {self._thinking_variable if name == "enable_thinking" else name: variables[name] for name in variables}
        try:
            prompt = self._render([dict(turn) for turn in turns], add_generation_prompt=opens_answer, **named)
            prompt.encode()  # a past call's arguments can hold half of a surrogate pair
        except UnicodeEncodeError as error:
            return error.object.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        except Exception as error:  # a template can raise anything
            reason = str(error)[:500]
            raise WorkerError(f"Correct the messages. The model's chat template can't use them: {reason}") from None
        return prompt

    def lacks_start(self, prompt: str) -> bool:
        """Whether the tokenizer is to add its start token. Some processors' templates leave that to it."""
        return self._is_transcript or (self._processor is not None and not prompt.startswith(self._start_token))

    def render_unfinished(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        """The prompt up to the end of the last message's text, so that the model goes on with it."""
        last = turns[-1] | {"content": turns[-1]["content"] + MARK}
        prompt, found, _ = self.render([*turns[:-1], last], variables, opens_answer=False).rpartition(MARK)
        if not found:
            raise WorkerError("The model's chat template leaves out the last message, so it can't be continued.")
        return prompt


def _transcript(
    turns: Sequence[Turn], add_generation_prompt: bool, role_mapping: Mapping[str, str] | None = None, **_: object
) -> str:
    """For a model without a template, in the form that mlx-lm's server uses."""
    roles = role_mapping or _TRANSCRIPT_ROLES
    text = "".join(f"{roles.get(turn['role'], '')}{turn['content']}{roles.get('stop', '')}" for turn in turns)
    return (text + roles.get("assistant", "") * add_generation_prompt).rstrip()
