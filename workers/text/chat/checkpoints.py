"""The places in a prompt at which a later prompt is likely to part from it.

A model whose state can't be cut back resumes only from where that state was kept. These are the places to keep it:
the end of the system prompt and the tools, the end of each later system or user message, and the opening of the answer.

A template gives only text, so the conversation is rendered once more with a mark after each such message. The mark is
random, which no message can imitate. Each end then moves on over the markup that closes a message whatever follows it,
and becomes a count of tokens that don't depend on what follows.
"""

import re
import secrets
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import Any

from workers.text.chat.conversation import Turn, as_parts
from workers.text.chat.fitting import SAMPLE_TOOL, Fitter, sample
from workers.text.chat.template import Template, Unusable

# Text that follows can merge with a text's last tokens, but never across a marker's token.
UNSETTLED_TOKENS = 3

# Some templates look at how a message ends, so its last word is repeated after the mark.
_LAST_WORD = re.compile(r'[^\s"\\]*\Z')
_LAST_WORD_CHARACTERS = 32
# For each role, a sample that ends with it, and the messages that may come next.
_SAMPLES = {
    "user": ("user", ("assistant user", "+call tool", "user", "system")),
    "system": ("user assistant user system", ("assistant user", "user", "system")),
    "tool": ("user +call tool", ()),
}
_ANSWERS = ("assistant user", "+call tool")

# Renders turns as the request at hand does, from fitting them on.
Render = Callable[[list[Turn]], str]


class Checkpoints:
    def __init__(self, template: Template, fitter: Fitter) -> None:
        self._template, self._fitter = template, fitter
        self._closing, self._past_opening = lru_cache(64)(self._find_closing), lru_cache(64)(self._find_past_opening)

    def in_text(
        self, text: str, turns: list[Turn], render: Render, variables: dict[str, Any], last: str | None
    ) -> list[int]:
        """The places, as counts of characters. `text` is what `render` makes of `turns`.

        `last` is `opening` if the template opens an answer, `message` if something that is not part of the history
        follows the last message, and None otherwise.
        """
        # Of a request's variables, only switches and words are known to change a template's markup.
        settings = tuple((k, v) for k, v in variables.items() if isinstance(v, bool | str) and len(str(v)) < 20)
        system = list(takewhile(lambda turn: turn["role"] == "system", turns))
        places = []
        try:
            if system or variables.get("tools"):
                places.append(_shared(render([*system, {"role": "user", "content": secrets.token_hex(8)}]), text))
            marked = [
                at
                for at, turn in enumerate(turns)
                if (turn["role"] in ("system", "user") and at != len(system) - 1)
                or (last == "message" and at == len(turns) - 1)
            ]
            for at, end in _message_ends(text, turns, marked, render):
                places.append(self._closed(text, end, turns[at], settings))
        except Unusable:
            pass  # checkpoints only save time
        if last == "opening":
            beyond = self._past_opening("tool" if turns[-1]["role"] == "tool" else "user", settings)
            places.append(len(text) - len(beyond) * text.endswith(beyond))
        return sorted(set(places))

    def _closed(self, text: str, end: int, turn: Turn, settings: tuple[tuple[str, Any], ...]) -> int:
        closing = self._closing(turn["role"], settings) if turn["role"] in _SAMPLES else ""
        content = turn["content"] if isinstance(turn["content"], str) else turn["content"][-1].get("text", "")
        for rest in (content[len(content.rstrip()) :] + closing, closing):  # a template may trim the message
            if closing and text.startswith(rest, end):
                return end + len(rest)
        return end

    def _find_closing(self, role: str, settings: tuple[tuple[str, Any], ...]) -> str:
        """What follows a message of this role in every prompt. Nothing does, if the next message can join it."""
        start, sequels = _SAMPLES[role]
        return _common_start(self._after(start, ("", *sequels), settings)) if sequels else ""

    def _find_past_opening(self, role: str, settings: tuple[tuple[str, Any], ...]) -> str:
        """The end of a prompt that is gone once its answer is part of the history, such as `<think>`."""
        start, _ = _SAMPLES[role]
        ending = next(self._after(start, ("",), settings), "")
        return ending[len(_common_start([ending, *self._after(start, _ANSWERS, settings)])) :]

    def _after(self, start: str, sequels: Iterable[str], settings: tuple[tuple[str, Any], ...]) -> Iterator[str]:
        """For each sequel, the prompt from the end of the last message of `start`."""
        for sequel in sequels:
            turns = self._fitter.fit(sample(f"{start} {sequel}"), self._template.markup)
            tools = {"tools": [SAMPLE_TOOL]} if "+call" in start + sequel else {}
            prompt = self._template.sample(turns, **dict(settings) | tools) or ""
            _, found, rest = prompt.partition(f"word{len(start.split()) - 1}a")
            if found:
                yield rest


def _message_ends(text: str, turns: list[Turn], marked: Sequence[int], render: Render) -> Iterator[tuple[int, int]]:
    """For each marked turn, where its last visible character ends in `text`."""
    mark, turns, repeated = f"m{secrets.token_hex(8)}", list(turns), {}
    for at in marked:
        turns[at], repeated[at] = _with_mark(turns[at], f"{mark}{at}m")
    first, *rest = re.split(rf"{mark}(\d+)m", render(turns)) if marked else [""]
    owners = [int(number) for number in rest[::2]]
    pieces = [first, *(piece.removeprefix(repeated[at]) for at, piece in zip(owners, rest[1::2], strict=True))]
    # Should a mark change what the template does with one message, the others are found from either end.
    end = 0
    for at, piece in zip(owners, pieces, strict=False):
        if not text.startswith(piece, end):
            break
        end += len(piece)
        yield at, end
    else:
        return
    end = len(text)
    for at, piece in zip(reversed(owners), reversed(pieces), strict=False):
        if not text.endswith(piece, 0, end):
            break
        end -= len(piece)
        yield at, end


def _with_mark(turn: Turn, mark: str) -> tuple[Turn, str]:
    """The turn with the mark before its last blanks, and the word that is repeated after the mark."""
    parts = as_parts(turn["content"])
    before, text = (parts[:-1], parts[-1]["text"]) if "text" in parts[-1] else (parts, "")
    visible = text.rstrip()
    word = _LAST_WORD.findall(visible[-_LAST_WORD_CHARACTERS:])[0]
    text = visible + mark + word + text[len(visible) :]
    return turn | {"content": [*before, *as_parts(text)] if before else text}, word


def _shared(first: str, second: str) -> int:
    """The length of the start that two texts share. Halving compares at the speed of C."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda at: not second.startswith(first[: at + 1]))


def _common_start(texts: Iterable[str]) -> str:
    first, *others = list(texts) or [""]
    return first[: min((_shared(first, other) for other in others), default=len(first))]


def in_tokens(places: Iterable[int], tokens: Sequence[int], ends: Sequence[int], markers: Collection[int]) -> list[int]:
    """For each place in a text, how many of its tokens are settled there. `ends` says where each token ends."""
    counts = []
    for place in places:
        count = bisect_right(ends, place)
        least = max(0, count - UNSETTLED_TOKENS)
        counts.append(next((at for at in range(count, least, -1) if tokens[at - 1] in markers), least))
    return counts


def moved(counts: Iterable[int], tokens: Sequence[int], expanded: Sequence[int]) -> list[int]:
    """The same places among `expanded`, in which some of `tokens` were replaced, as a processor replaces placeholders.

    A token that occurs equally often in both was left alone, so its occurrences pair up in order.
    """
    before, after = Counter(tokens), Counter(expanded)
    kept = {token for token, times in before.items() if after[token] == times}
    kept_before = list(accumulate((token in kept for token in tokens), initial=0))
    places = [at for at, token in enumerate(expanded) if token in kept]
    return [
        places[kept_before[count]]
        if count < len(tokens) and tokens[count] in kept
        else places[kept_before[count] - 1] + 1
        for count in counts
        if kept_before[count]
    ]
