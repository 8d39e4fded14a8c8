"""The `vlm` kind. It differs from `chat` only in its engine, so a spare has other imports to do for it."""

from functools import partial

from workers import text

warm = partial(text.warm, kind="vlm")
serve = text.serve
