"""A model's chat template: the prompt that it makes, and the markers that it uses."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from workers.contract.options import TextOptions
from workers.runtime.errors import WorkerError
from workers.text import libraries
from workers.text.chat.conversation import Turn, as_parts
from workers.text.chat.markup import Markup
from workers.text.chat.vocabulary import Vocabulary
from workers.text.engine.interface import Engine

# Put after a message to find its end in the prompt. It is made of private-use characters, which no template trims.
MARK = "\U000f0a11\U000f0a12"
# The variables that `thinking` sets, each in the form that the template takes.
THINKING_VARIABLES = ("enable_thinking", "reasoning_effort")
_TRANSCRIPT_ROLES = {"system": "ASSISTANT's RULE: ", "user": "USER: ", "assistant": "ASSISTANT: ", "stop": "\n"}


class Unusable(WorkerError):
    """The template or the processor failed on a conversation, and may yet take a plainer one."""


class Template:
    def __init__(self, engine: Engine, vocabulary: Vocabulary, options: TextOptions) -> None:
        tokenizer, self._processor, self._added = engine.tokenizer, engine.processor, vocabulary.added
        if options.chat_template is not None:
            for holder in filter(lambda each: each is not None, (tokenizer, self._processor)):
                holder.chat_template = options.chat_template
        source = getattr(self._processor, "chat_template", None) or tokenizer.chat_template or ""
        self.source = "\n".join(source.values()) if isinstance(source, dict) else str(source)
        self.arguments = options.chat_template_args
        self._start_token = tokenizer.bos_token or ""

        coded = tokenizer.init_kwargs.get("chat_template_type") if options.chat_template is None else None
        # A tokenizer from the model's own files may render prompts itself.
        in_code = bool(coded) or tokenizer.apply_chat_template.__module__ != "transformers.tokenization_utils_base"
        self._render: libraries.Render = partial(tokenizer.apply_chat_template, tokenize=False)
        if coded:
            self._render = libraries.coded_template(coded)
        elif self._processor is not None:
            self._render = partial(libraries.render_with_media, self._processor, engine.config)
        elif not source and not in_code:
            self._render = _transcript

        parser = tokenizer.init_kwargs.get("tool_parser_type") or getattr(self._processor, "tool_parser_type", None)
        markers = engine.config.get("thinking_start_token"), engine.config.get("thinking_end_token")
        self.markup = Markup.of_model(self.source, vocabulary.added, parser or coded, markers, in_code)

    def knows(self, marker: str) -> bool:
        return marker in self._added or marker in self.source

    def render(self, turns: Sequence[Turn], variables: Mapping[str, Any], opens_answer: bool = True) -> str:
        messages = [turn | {"content": self._content(turn)} for turn in turns]
        try:
            prompt = self._render(messages, add_generation_prompt=opens_answer, **variables)
            prompt.encode()  # a past call's arguments can hold half of a surrogate pair
        except UnicodeEncodeError as error:
            return error.object.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        except Exception as error:  # a template can raise anything
            reason = str(error)[:500]
            raise Unusable(f"Correct the messages. The model's chat template can't use them: {reason}") from None
        return prompt

    def render_unfinished(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        """The prompt up to the end of the last message's text, so that the model goes on with it."""
        last = turns[-1] | {"content": turns[-1]["content"] + MARK}
        prompt, found, _ = self.render([*turns[:-1], last], variables, opens_answer=False).rpartition(MARK)
        if not found:
            raise WorkerError("The model's chat template leaves out the last message, so it can't be continued.")
        return prompt

    def sample(self, turns: Sequence[Turn], /, **variables: Any) -> str | None:
        """A rendering that only serves to learn what the template does. None if the template fails."""
        try:
            return self.render(turns, self._sample_arguments | variables)
        except Unusable:
            return None

    def lacks_start(self, prompt: str) -> bool:
        """Whether the tokenizer is to add its start token. Some processors' templates leave that to it."""
        return self.is_transcript or (self._processor is not None and not prompt.startswith(self._start_token))

    @property
    def is_transcript(self) -> bool:
        return self._render is _transcript

    @cached_property
    def _sample_arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if name not in THINKING_VARIABLES}

    def _content(self, turn: Turn) -> Any:
        """The template sees that there are images and clips, and never the things themselves."""
        if isinstance(turn["content"], str):
            return as_parts(turn["content"]) if self._needs_parts else turn["content"]
        return [{"type": part["type"]} if part["type"] in ("image", "audio") else part for part in turn["content"]]

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates skip content that isn't a list. With a processor, mlx-vlm sees to that."""

        def shows(content: object) -> bool:
            try:
                return MARK in self._render([{"role": "user", "content": content}], add_generation_prompt=True)
            except Exception:
                return False

        return self._processor is None and not shows(MARK) and shows(as_parts(MARK))


def _transcript(
    turns: Sequence[Turn], add_generation_prompt: bool, role_mapping: Mapping[str, str] | None = None, **_: object
) -> str:
    """For a model without a template, in the form that mlx-lm's server uses."""
    roles = role_mapping or _TRANSCRIPT_ROLES
    text = "".join(f"{roles.get(turn['role'], '')}{turn['content']}{roles.get('stop', '')}" for turn in turns)
    return (text + roles.get("assistant", "") * add_generation_prompt).rstrip()
