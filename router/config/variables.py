"""`${VAR}` in the registry's values."""

import os
import re
from collections.abc import Mapping
from typing import Any

from router.config import command_line
from router.config.document import KeyPath, Problem

# The router fills these in when it starts a command.
PORT = "${PORT}"
PROMPT_STORE = "${PROMPT_STORE}"

_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")
_SHELL_FORM = re.compile(r"(?<!\$)\$\{([A-Za-z_]\w*):?[-=?+][^}]*\}")


def names_in(value: Any) -> set[str]:
    return {name for is_escaped, name in _VARIABLE.findall(str(value)) if not is_escaped}


def expand(value: Any, environ: Mapping[str, str], problems: list[Problem], key: KeyPath = ()) -> Any:
    field = key[2] if len(key) > 2 and key[0] == "models" else None
    if field == "command" and len(key) == 3 and isinstance(value, str):
        try:
            value = command_line.split(value)  # first, so that a variable whose value has spaces stays one argument
        except ValueError as error:
            problems.append(Problem(key, f"can't split the command: {error}"))
    if isinstance(value, dict):
        return {name: expand(item, environ, problems, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [expand(item, environ, problems, (*key, index)) for index, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    if re.search("[\0\ud800-\udfff]", value):
        problems.append(Problem(key, "a backslash in double quotes made a character that can't be used. Use '...'"))

    def replace(match: re.Match[str]) -> str:
        if match[1] or (match[0] in (PORT, PROMPT_STORE) and field in ("command", "env")):
            return "${" + match[2] + "}"
        if match[2] not in environ:
            problems.append(Problem(key, f"the environment variable {match[2]} is not set"))
        return environ.get(match[2], match[0])

    # A command may hand this form to `sh -c`, and a template or a prompt may simply contain it.
    if field not in ("command", "options", "defaults", "aliases", "system") and (unread := _SHELL_FORM.search(value)):
        problems.append(Problem(key, f"only the plain form ${{{unread[1]}}} is read, with no default"))
    text = _VARIABLE.sub(replace, value)
    return os.path.expanduser(text) if field in ("command", "env") and text.startswith("~/") else text
