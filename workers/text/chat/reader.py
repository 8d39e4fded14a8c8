"""From an answer's bytes to its text, reasoning and tool calls.

A call's marker only starts a parser. If that fails, all that it has read is text after all, with the marker, and
reading goes on from there. So nothing is lost and nothing is read twice.
"""

import codecs
import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from workers.text.chat.formats.base import Call, Section, Tools
from workers.text.chat.formats.cursor import Cursor, Mismatch, Parser
from workers.text.chat.formats.values import as_json
from workers.text.chat.markup import Markup

# A header that is cut short has nothing for the client, so long as it holds only these.
_ROUTINE = re.compile(r"<\|\w+\|>|assistant|analysis|comment(ary)?|final|to(=(self|user)?)?|\s")


@dataclass(frozen=True)
class Layout:
    """How one request's answers are to be read. Without `markup` they are plain text, with any markers left in."""

    markup: Markup | None = None
    section: Section = "text"  # where the prompt leaves off
    tools: Sequence[dict[str, Any]] = ()
    json_text: bool = False  # a grammar makes the text JSON


@dataclass
class Stretch:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class _Attempt:
    """What may turn out to be calls."""

    cursor: Cursor
    parser: Parser[list[Call]]
    lead: str  # the marker or header
    origin: Section  # where its text belongs if it isn't


class Reader:
    """It is fed one token at a time. A grammar follows a reader of its own, so the two agree on where the answer is."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._markup, self._tools = layout, layout.markup, Tools(layout.tools)
        self._edges = self._markup.edges(calls=bool(layout.tools), json_text=layout.json_text) if self._markup else {}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # it may be the start of a marker
        self._waiting: list[str] = []  # a header so far, or the blanks of an opening
        self._attempt: _Attempt | None = None
        # Calls inside reasoning, and their text. They were only a draft if the reasoning goes on.
        self._drafted: list[Call] = []
        self._draft: list[str] = []
        self._is_fresh = layout.section != "text"  # nothing of this section has been passed on
        self._has_crossed = False
        self.section = layout.section
        self.sections_begun = 0
        self.after: Section | None = None  # the last reasoning or call to have ended, since any header
        self.recipient: str | None = None  # of the last header, if only that names the function
        self.last_character = ""  # of the text or reasoning, since the last marker but a call's

    @property
    def call_so_far(self) -> str:
        return "".join(self._attempt.cursor.split()) if self._attempt else ""

    def feed(self, data: bytes, last: bool = False) -> Stretch:
        stretch = Stretch()
        self._held += self._decoder.decode(data, last)
        while self._read_calls(self._attempt, stretch, last) if self._attempt else self._read_words(stretch, last):
            pass
        if last:
            self._deliver(self._drafted, stretch)
            rest = "".join(self._waiting)
            if self.section == "opening":
                stretch.text += self._trimmed(rest)
            elif _ROUTINE.sub("", rest):
                stretch.text += rest
            self._drafted, self._waiting = [], []
        return stretch

    def _read_words(self, stretch: Stretch, last: bool) -> bool:
        """Read up to the next marker. False once more bytes are needed."""
        held, edges = self._held, self._edges.get(self.section, {})
        if self._drafted:
            edges = edges | self._edges["reasoning"]
        found = [(held.index(marker), marker) for marker in edges if marker in held]
        end, marker = min(found) if found else (len(held) - (0 if last else _overlap(held, edges)), "")
        if self.section == "opening" and held[:end].strip():
            self._begin_words("", stretch)
            return True
        self._pass_on(held[:end], stretch)
        self._held = held[end + len(marker) :]
        if marker:
            self._cross(marker, edges[marker], stretch)
        return bool(marker)

    def _begin_words(self, words: str, stretch: Stretch) -> None:
        """An opening turns out to hold more than blanks."""
        words, self._waiting = "".join(self._waiting) + words, []
        if self._drafted:
            words, self._draft, self._drafted = "".join(self._draft) + words, [], []
            self._enter("reasoning")
            self._is_fresh = False
        else:
            self.section = "text"
            words, self._held = (
                (self._trimmed(words), self._held) if words.strip() else ("", self._trimmed(words + self._held))
            )
        self._pass_on(words, stretch)

    def _trimmed(self, text: str) -> str:
        """SentencePiece starts a text with a space, and models put blank lines after a marker."""
        return text.lstrip("\n") if self._has_crossed else text.removeprefix(" ")

    def _pass_on(self, text: str, stretch: Stretch) -> None:
        if self.section == "text":
            stretch.text += text
        elif self.section == "reasoning":
            text = text.lstrip("\n") if self._is_fresh else text
            self._is_fresh = self._is_fresh and not text
            stretch.reasoning += text
        else:
            self._waiting.append(text)
            return
        self.last_character = text[-1:] or self.last_character

    def _cross(self, marker: str, section: Section, stretch: Stretch) -> None:
        assert self._markup is not None
        origin, lead, self._waiting = self.section, "".join(self._waiting) + marker, []
        if origin == "header" and (headers := self._markup.headers):
            section, self.recipient = headers.section(lead, self._tools), headers.recipient(lead, self._tools)
            self.after = None
        if self._layout.json_text:
            self._held = ""  # the rest of the marker's last token was chosen before the section's grammar applied
        if section == "call":
            cursor = Cursor()
            self._attempt = _Attempt(cursor, self._markup.calls.read(cursor, self._tools, lead), lead, origin)
        else:
            self._deliver(self._drafted, stretch)
            self._drafted, self._draft, self._is_fresh, self._has_crossed = [], [], True, True
            self.after, self.last_character = "reasoning" if origin == "reasoning" else self.after, ""
        self._enter(section)

    def _read_calls(self, attempt: _Attempt, stretch: Stretch, last: bool) -> bool:
        """False once more bytes are needed."""
        attempt.cursor.add(self._held, last)
        self._held = ""
        try:
            next(attempt.parser)
        except StopIteration as end:
            calls: list[Call] = end.value
        except Mismatch:
            calls = []
        else:
            return False
        written, self._held = attempt.cursor.split()
        self._attempt, written = None, attempt.lead + written
        if not calls:
            self._enter("text" if attempt.origin == "header" else attempt.origin)
            (self._begin_words if self.section == "opening" else self._pass_on)(written, stretch)
            return True
        if attempt.origin == "reasoning" or self._drafted:
            self._drafted += calls
            self._draft.append(written)
        else:
            self._deliver(calls, stretch)
        self.after, self.last_character, self._has_crossed = "call", "", True
        self._enter("opening")
        return True

    def _enter(self, section: Section) -> None:
        self.section = section
        self.sections_begun += 1

    def _deliver(self, calls: Iterable[Call], stretch: Stretch) -> None:
        for call in calls:
            function = {"name": call.name, "arguments": as_json(self._tools.schema(call.name).typed(call.arguments))}
            identifier = call.id or f"call_{uuid.uuid4().hex[:24]}"
            stretch.calls.append({"id": identifier, "type": "function", "function": function})


class StopScanner:
    """Stop sequences, matched on text. Matching on tokens misses one that the model spells with other tokens."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def feed(self, piece: str) -> str:
        """The text that is now known to come before any stop sequence."""
        if self.matched is not None:
            return ""
        text = self._held + piece
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            start, self.matched = min(found)
            self._held = ""
            return text[:start]
        start = len(text) - _overlap(text, self._stops)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _overlap(text: str, markers: Iterable[str]) -> int:
    """How many characters at the end of `text` may be the start of a marker."""
    longest = 0
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker)))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        longest = max(longest, len(text) - at if at >= 0 else 0)
    return longest
