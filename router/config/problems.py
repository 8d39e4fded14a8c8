"""Mistakes in the configuration, and where they stand."""

from dataclasses import dataclass

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Problem:
    key: KeyPath
    message: str

    def describe(self, place: str) -> str:
        key = ".".join(str(part) for part in self.key if isinstance(part, str))
        return ": ".join(part for part in (place, key, self.message) if part)


class ConfigError(Exception):
    """One line for each mistake."""
