"""The compaction items of release 36e81e9, which clients may still hold.

mlx-vlm's server made them. Each is a list of input items, encrypted with a key that it kept in a file.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson

from router.dialects.documents import Json
from router.errors import ApiError

_PREFIX = "mlx-vlm.compaction.v1."


def unsealed(request: Json, model_env: Mapping[str, str]) -> Json:
    """The request with the content of its last such item, in place of that item and all before it."""
    items = request["input"] if isinstance(request.get("input"), list) else []
    for index in reversed(range(len(items))):
        match items[index]:
            case {"type": "compaction", "encrypted_content": str(content)} if content.startswith(_PREFIX):
                earlier = _decrypt(content.removeprefix(_PREFIX), _key_file({**os.environ, **model_env}))
                return request | {"input": earlier + items[index + 1 :], "previous_response_id": None}
    return request


def _key_file(env: Mapping[str, str]) -> Path:
    folder = env.get("MLX_VLM_CACHE_HOME", "~/.cache/mlx-vlm")
    return Path(env.get("MLX_VLM_COMPACTION_KEY_FILE", f"{folder}/compaction.key")).expanduser()


def _decrypt(token: str, key_file: Path) -> list[Any]:
    try:
        from cryptography.fernet import Fernet, InvalidToken  # it comes with mlx-vlm, and few routers ever need it
    except ImportError:
        raise _unreadable("mlx-swap's `vlm` extra") from None
    try:
        return list(orjson.loads(Fernet(key_file.read_bytes().strip()).decrypt(token))["items"])
    except (InvalidToken, OSError, ValueError):
        raise _unreadable("the file compaction.key that it was made with") from None


def _unreadable(needed: str) -> ApiError:
    message = f"`input` has a compaction item of mlx-vlm's, which can't be read without {needed}."
    return ApiError(400, "invalid_request", f"{message} Send the whole conversation instead.")
