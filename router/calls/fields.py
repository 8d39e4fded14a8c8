"""The named fields of a body. Changes are spliced in, so every other byte reaches the worker as it was sent."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from router.calls.body import Splice

READ_FIELDS = ("model", "name", "keep_alive", "service_tier")  # the only ones whose values the router looks at
LONGEST_VALUE_BYTES = 4096


class Span(NamedTuple):
    """Where a field's value stands."""

    name: str
    start: int
    end: int
    blank: bool  # null, or empty in a form, which both mean absent


class Fields(ABC):
    values: dict[str, Any]  # of those READ_FIELDS that are neither null nor empty

    @abstractmethod
    def spans(self) -> list[Span]: ...

    @abstractmethod
    def encode(self, value: Any) -> bytes: ...

    @abstractmethod
    def insertion(self, added: dict[str, Any], spans: list[Span]) -> Splice: ...

    def has(self, name: str) -> bool:
        return any(span.name == name and not span.blank for span in self.spans())

    def splices(self, overrides: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[Splice]:
        spans = self.spans()
        given = {span.name.removesuffix("[]") for span in spans if not span.blank}
        # Null is how an alias takes away one of its model's defaults.
        changes = {
            name: value
            for name, value in defaults.items()
            if value is not None and name.removesuffix("[]") not in given
        }
        changes |= overrides
        splices = [
            Splice(span.start, span.end, self.encode(changes[span.name])) for span in spans if span.name in changes
        ]
        present = {span.name for span in spans}
        if added := {name: value for name, value in changes.items() if name not in present}:
            splices.append(self.insertion(added, spans))
        return splices


def form_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def form_pairs(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A list becomes repeated fields, named as OpenAI's clients name them."""
    for name, value in fields.items():
        if isinstance(value, list):
            yield from ((name.removesuffix("[]") + "[]", form_text(item)) for item in value)
        else:
            yield name, form_text(value)
