"""Whether and how hard a model is to think, said in the words that its own template takes.

Clients have one switch and one ladder of efforts. A template has a switch under one of several names, some of the
efforts, both or neither. Where nobody asks for anything it is told nothing, and follows its own default.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from workers.text.chat.request import ChatRequest, Reasoning
from workers.text.chat.template import MARK, THINKING_VARIABLES, Template

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_NO_EFFORT = ("none", "off", "disabled", "false", "0")
_ANY_EFFORT = ("", "auto", "default")
# Each switch's variable, and its values for off and on.
_SWITCHES = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("thinking_mode", "chat", "thinking"),
    ("thinking_mode", "disabled", "enabled"),
)
_EFFORT_VARIABLES = ("reasoning_effort", "reasoning_strength")


class Thinking:
    def __init__(self, template: Template) -> None:
        self._template = template

    def variables(self, request: ChatRequest) -> dict[str, Any]:
        """All of the template's variables but the tools: the request's, over those of the model's entry."""
        given = {"documents": request.documents, "role_mapping": self._template.is_transcript and request.role_mapping}
        given = self._template.arguments | {k: v for k, v in given.items() if v} | request.chat_template_kwargs
        others = {name: value for name, value in given.items() if name not in THINKING_VARIABLES}
        is_on, effort = self._wish(request)
        if is_on is None:
            return others
        name, off, on = self._switch or _SWITCHES[0]
        variable, efforts = self._efforts
        if efforts and not self._switch and not is_on:
            effort = efforts[0]
        elif efforts and not self._switch and effort is None and not self._is_on_by_default:
            effort = "medium"
        if is_on and effort in EFFORTS and (thinking := [each for each in efforts if each != "none"]):
            effort = min(reversed(thinking), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(str(effort))))
        elif effort is not None and effort not in EFFORTS and self._sample(**{variable: effort}) is None:
            effort = None
        return {name: on if is_on else off} | ({} if effort is None else {variable: effort}) | others

    def is_on(self, request: ChatRequest) -> bool:
        is_on, _ = self._wish(request)
        return self._is_on_by_default if is_on is None else is_on

    def _wish(self, request: ChatRequest) -> tuple[bool | None, object]:
        """Whether to think, or None if nobody says, and with which effort."""
        reasoning = request.reasoning or Reasoning()
        enabled = reasoning.enabled if request.enable_thinking is None else request.enable_thinking
        asked = {"enable_thinking": enabled, "reasoning_effort": request.reasoning_effort or reasoning.effort}
        wishes = [_read(each) for each in (request.chat_template_kwargs, asked, self._template.arguments)]
        # A `reasoning` object that names nothing turns thinking on, unless the model's entry turns it off.
        is_on = next((is_on for is_on, _ in wishes if is_on is not None), True if request.reasoning else None)
        return is_on, next((effort for _, effort in wishes if effort is not None), None) if is_on else None

    @cached_property
    def _switch(self) -> tuple[str, object, object] | None:
        for name, off, on in _SWITCHES:
            prompts = {self._sample(**{name: off}), self._sample(**{name: on})}
            if len(prompts) == 2 and None not in prompts:
                return name, off, on
        return None

    @cached_property
    def _efforts(self) -> tuple[str, list[str]]:
        """The template's variable for the effort, and the efforts that it knows, from the least."""
        source = self._template.source
        variable = next((name for name in _EFFORT_VARIABLES if name in source), None)
        if variable is None:
            return _EFFORT_VARIABLES[0], []
        on = {self._switch[0]: self._switch[2]} if self._switch else {}
        if MARK in (self._sample(**on, **{variable: MARK}) or ""):  # it passes any word on, as gpt-oss's does
            return variable, ["low", "medium", "high"]
        # Some take an effort that they don't know for their highest, so an effort must also be named in them.
        named = [effort for effort in EFFORTS if re.search(f"""["']{effort}["']""", source)]
        return variable, [effort for effort in named if self._sample(**on, **{variable: effort}) is not None]

    @cached_property
    def _is_on_by_default(self) -> bool:
        if self._switch:
            return self._sample() != self._sample(**{self._switch[0]: self._switch[1]})
        variable, efforts = self._efforts
        return "none" not in efforts or self._sample() != self._sample(**{variable: "none"})

    def _sample(self, **variables: object) -> str | None:
        return self._template.sample([{"role": "user", "content": "Hello"}], **variables)


def _read(variables: Mapping[str, Any]) -> tuple[bool | None, object]:
    """An effort turns thinking on, and `none` turns it off."""
    is_on, effort = variables.get("enable_thinking"), variables.get("reasoning_effort")
    effort = effort.strip().lower() if isinstance(effort, str) else effort
    if effort is None or effort in _ANY_EFFORT:
        return None if is_on is None else bool(is_on), None
    is_some = effort not in _NO_EFFORT
    return is_some if is_on is None else bool(is_on), effort if is_some else None
