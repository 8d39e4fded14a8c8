"""From an answer's bytes to its text, reasoning and tool calls."""

import codecs
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from workers.text.chat.markup import Markup, Section, overlap, parse_json, recipient, section_after


@dataclass(frozen=True)
class Layout:
    """How one request's answers are to be read. Without `markup` they are plain text, with any markers left in."""

    markup: Markup | None = None
    section: Section = "text"  # where the prompt leaves off
    tools: Sequence[dict[str, Any]] = ()
    json_text: bool = False  # a grammar makes the text JSON
    json_calls: bool = False  # a grammar makes each call JSON, whatever the model's own format


@dataclass
class Stretch:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)


class Reader:
    """It is fed one token at a time. A grammar follows a reader of its own, so the two agree on where the answer is."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._markup = layout, layout.markup
        self._edges = self._markup.edges(calls=bool(layout.tools), json_text=layout.json_text) if self._markup else {}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # it may be the start of a marker
        self._body = ""  # the call or header so far
        self._is_fresh = layout.section != "text"  # nothing of this section has been passed on
        self.section = layout.section
        self.header = ""
        self.markers_seen = 0

    def feed(self, data: bytes, last: bool = False) -> Stretch:
        stretch = Stretch()
        self._held += self._decoder.decode(data, last)
        while self._step(stretch, last):
            pass
        if last:
            self._leave(stretch)
        return stretch

    def _step(self, stretch: Stretch, last: bool) -> bool:
        """Read up to the next marker. False once more bytes are needed."""
        held, edges = self._held, self._edges.get(self.section, {})
        found = [(held.index(marker), marker) for marker in edges if marker in held]
        end, marker = min(found) if found else (len(held) - (0 if last else overlap(held, edges)), "")
        if self.section != "opening":
            self._take(held[:end], stretch)
        elif held[:end].strip() or (last and not marker):
            self.section = "text"
            # SentencePiece starts a text with a space, and models put blank lines after a marker.
            self._held = held.lstrip("\n") if self.markers_seen else held.removeprefix(" ")
            return True
        elif not marker:
            return False
        self._held = held[end + len(marker) :]
        if not marker:
            return False
        if self.section == "call" and self._layout.json_calls and not _is_json(self._body):
            self._body += marker  # it stands inside a string
        else:
            self._enter(edges[marker], stretch)
        return True

    def _take(self, text: str, stretch: Stretch) -> None:
        if self.section == "text":
            stretch.text += text
        elif self.section == "reasoning":
            text = text.lstrip("\n") if self._is_fresh else text
            self._is_fresh = self._is_fresh and not text
            stretch.reasoning += text
        else:
            self._body += text

    def _enter(self, section: Section, stretch: Stretch) -> None:
        if self.section == "header" and self._markup and self._markup.is_harmony:
            self.header = self._body
            section = section_after(self.header, [tool["function"]["name"] for tool in self._layout.tools])
        self._leave(stretch)
        self.section, self._is_fresh = section, True
        self.markers_seen += 1
        if self._layout.json_text or self._layout.json_calls:
            # The rest of the token that ended the marker was chosen before the section's grammar applied.
            self._held = "" if section == "call" or self._layout.json_text else self._held

    def _leave(self, stretch: Stretch) -> None:
        body, self._body = self._body, ""
        if self.section == "call":
            calls = self._parse(body)
            stretch.calls += calls
            if not calls:  # the client is better off seeing it than getting an empty answer
                stretch.text += body

    def _parse(self, body: str) -> list[dict[str, Any]]:
        assert self._markup is not None
        try:
            parse = parse_json if self._layout.json_calls else self._markup.calls.parse
            parsed = parse(body, list(self._layout.tools))
            if self._markup.is_harmony:
                parsed = {"name": recipient(self.header), "arguments": parsed}
            return [_call(each) for each in (parsed if isinstance(parsed, list) else [parsed])]
        except Exception:  # each of the backends' parsers has its own way to fail
            return []


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _call(parsed: dict[str, Any]) -> dict[str, Any]:
    name, arguments = parsed["name"], parsed.get("arguments", parsed.get("parameters", {}))
    if isinstance(arguments, str):  # some models write their arguments as a string of JSON
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("A call has a name and an object of arguments.")
    # Half of a surrogate pair can be written only as an escape.
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
    identifier = str(parsed.get("id") or f"call_{uuid.uuid4().hex[:24]}")
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": text}}
