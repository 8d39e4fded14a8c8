"""llama-swap's macros, filled in. `${env.NAME}` becomes the registry's `${NAME}`, so that no secret is written out."""

import json
import re
from typing import Any

from router.config import words
from router.config.words import LINE_END

MOST_CHARACTERS = 10**6  # for one model: macros can multiply a small file without bound

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_COMMENT_LINE = re.compile(rf"(?:^|(?<=[\n{LINE_END}]))[ \t]*#[^\n{LINE_END}]*")
_JSON_VALUE = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?|true|false")


class Macros:
    """Its methods raise ValueError."""

    def __init__(self, defined: dict[str, Any]) -> None:
        self._defined = defined
        self._characters = 0

    def of_model(self, name: str, own: dict[str, Any]) -> "Macros":
        return Macros(self._defined | own | {"MODEL_ID": name})

    def command(self, written: Any) -> list[str]:
        if not isinstance(written, str) or not (command := words.split(self._fill(written, (), is_command=True))):
            raise ValueError("it has no cmd")
        return command

    def text(self, written: Any) -> str:
        if not isinstance(written, str):
            raise ValueError("a value that should be text is blank, a list or a mapping")
        return self._fill(written, (), is_command=False).replace(LINE_END, "").strip()

    def value(self, written: Any) -> Any:
        """A macro that stands alone keeps its type."""
        if isinstance(written, dict):
            return {self.text(key): self.value(item) for key, item in written.items()}
        if isinstance(written, list):
            return [self.value(item) for item in written]
        if not isinstance(written, str) or not _MACRO.search(written):
            return written
        text = self.text(written)
        return json.loads(text) if _MACRO.fullmatch(written) and _JSON_VALUE.fullmatch(text) else text

    def _fill(self, text: str, within: tuple[str, ...], is_command: bool) -> str:
        def replace(match: re.Match[str]) -> str:
            name = match[1]
            if name == "PORT" or re.fullmatch(r"env\.[A-Za-z_]\w*", name):
                return "${" + name.removeprefix("env.") + "}"
            if name not in self._defined:
                raise ValueError(f"the macro {name} is not defined")
            if name in within or len(within) > 32:
                raise ValueError(f"the macro {name} refers to itself, or lies over 32 deep")
            if not isinstance(value := self._defined[name] or "", str):
                raise ValueError(f"the macro {name} is a list or a mapping")
            self._characters += len(value) + 1
            if self._characters > MOST_CHARACTERS:
                raise ValueError(f"its macros come to over {MOST_CHARACTERS:,} characters")
            # The end of its last line matters only where that ends a comment.
            value = value if "#" in value else re.sub(rf"{LINE_END} *\Z", "", value)
            return self._fill(value, (*within, name), is_command)

        # A macro in a comment line may have several lines, of which only the first would stay a comment.
        return _MACRO.sub(replace, _COMMENT_LINE.sub("", text) if is_command else text)
