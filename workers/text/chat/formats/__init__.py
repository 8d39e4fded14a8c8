"""The formats in which models write tool calls. Nothing here imports MLX, a tokenizer or llguidance.

A format's module has its parser and its grammar. To add one, write that module and put it in `FORMATS`.

The parsers stand on `cursor`, and keep each value as it was written (`values`). Then `schema` gives it its type. The
grammars stand on `lark`, over the same reading of the schema.
"""

from collections.abc import Collection

from workers.text.chat.formats import harmony, kimi_k3
from workers.text.chat.formats.atem import ATEM, MUSE
from workers.text.chat.formats.base import CallFormat
from workers.text.chat.formats.deepseek import DEEPSEEK_V4, DEEPSEEK_V4_1
from workers.text.chat.formats.gemma import FUNCTION_GEMMA, GEMMA4
from workers.text.chat.formats.glm import GLM, LONGCAT
from workers.text.chat.formats.harmony import HARMONY
from workers.text.chat.formats.inkling import INKLING
from workers.text.chat.formats.json_calls import COHERE, ERGO, JSON_TOOLS, TAUGHT
from workers.text.chat.formats.kimi_k2 import KIMI_K2
from workers.text.chat.formats.kimi_k3 import KIMI_K3
from workers.text.chat.formats.minicpm import MINICPM
from workers.text.chat.formats.minimax import MINIMAX_M2, MINIMAX_M3
from workers.text.chat.formats.mistral import LISTING_MISTRAL, MISTRAL
from workers.text.chat.formats.pythonic import PYTHONIC
from workers.text.chat.formats.qwen import QWEN

__all__ = ["FORMATS", "HARMONY", "NAMES", "TAUGHT", "CallFormat", "detect"]

# A template has the first format whose signs it shows.
FORMATS: tuple[CallFormat, ...] = (
    *(MUSE, ATEM, GEMMA4, FUNCTION_GEMMA, COHERE, DEEPSEEK_V4, DEEPSEEK_V4_1, ERGO, MINIMAX_M3, MINIMAX_M2, LONGCAT),
    *(GLM, PYTHONIC, QWEN, KIMI_K2, KIMI_K3, MINICPM, MISTRAL, LISTING_MISTRAL, HARMONY, INKLING, JSON_TOOLS, TAUGHT),
)
# The names that mlx-lm and mlx-vlm give their parsers, which checkpoints and requests use.
NAMES = {each.name: each for each in reversed(FORMATS)} | {"laguna": GLM}


def detect(template: str, tokens: Collection[str] = (), declared: str | None = None) -> CallFormat:
    """A model's format, from its template's source, its added tokens and the `tool_parser_type` of its tokenizer."""
    if all(token in tokens for token in harmony.TOKENS):
        return HARMONY
    shown = next(
        (each for each in FORMATS if any(all(sign in template for sign in signs) for signs in each.signs)), None
    )
    if isinstance(declared, str) and declared in NAMES and (shown is None or shown.name != declared):
        return shown if declared == ATEM.name and shown is MUSE else NAMES[declared]
    if shown:
        return shown
    if all(token in tokens for token in kimi_k3.TOKENS):
        return KIMI_K3
    return PYTHONIC if PYTHONIC.start in tokens and PYTHONIC.end in tokens else TAUGHT
