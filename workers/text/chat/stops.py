"""Stop sequences, matched on text. Matching on tokens misses one that the model spells with other tokens."""

from collections.abc import Sequence

from workers.text.chat.markup import overlap


class StopScanner:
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
        start = len(text) - overlap(text, self._stops)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
