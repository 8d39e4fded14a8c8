"""What clients are told about a model without loading it: its context length, its abilities and its make."""

import contextlib
import math
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from router.config import Model
from router.models import command, gguf, weights
from workers.contract import backends

_LENGTH_KEYS = ("max_position_embeddings", "max_sequence_length", "max_seq_len", "n_positions", "n_ctx", "seq_length")
_THINKING = re.compile(r"<think>|enable_thinking|reasoning_effort|reasoning_content|\[THINK\]")
_FILL_IN_TOKEN = re.compile(r"fim.(prefix|begin)|<PRE>|\[PREFIX\]")
_LONGEST_REAL_CONTEXT = 10**9  # tokenizers write 1e30 for "no limit"


@dataclass(frozen=True)
class Details:
    format: str = ""  # safetensors, gguf, npz or pth
    family: str = ""
    parameter_count: int = 0
    quantization: str = ""  # such as Q4, Q4_K_M or BF16
    template: str = ""  # the chat template
    tool_parser: str = ""  # the format of calls that its tokenizer declares
    fills_in: bool = False  # its tokenizer has tokens for filling in the middle of a text
    sees_images: bool = False

    @property
    def parameter_size(self) -> str:
        """As Ollama writes it: 134.5M or 7.6B."""
        count = self.parameter_count
        scale, unit = (10**9, "B") if count >= 10**9 else (10**6, "M") if count >= 10**6 else (10**3, "K")
        return f"{count / scale:.1f}".removesuffix(".0") + unit if count else ""


def describe(folder: Path, config: dict[str, Any], files: list[Path], options: dict[str, Any]) -> Details:
    tokenizer = _read_optional(folder / "tokenizer_config.json")
    quantization = config.get("quantization")
    bits = quantization.get("bits") if isinstance(quantization, dict) else None
    counts = _count_parameters(files, bits if isinstance(bits, int) and bits > 0 else None)
    tokens = [
        tokenizer.get(key) for key in ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")
    ]
    return Details(
        format=files[0].suffix.removeprefix("."),
        family=backends.architecture(config) or "",
        parameter_count=counts.total(),
        quantization=f"Q{bits}" if bits else counts.most_common(1)[0][0] if counts else "",
        # Many models share a template, and a thousand copies of it would show in the router's size.
        template=sys.intern(str(options.get("chat_template") or chat_template(folder, tokenizer))),
        tool_parser=str(tokenizer.get("tool_parser_type") or ""),
        fills_in=bool(_FILL_IN_TOKEN.search(str(tokens))),
        sees_images="vision_config" in config,
    )


def describe_gguf(model: Model, main: Path) -> Details:
    header = gguf.read(main)
    return Details(
        format="gguf",
        family=header.architecture,
        parameter_count=sum(gguf.read(part).parameter_count for part in weights.shards_of(main)),
        quantization=gguf.QUANTIZATIONS.get(header.values.get("general.file_type", -1), ""),
        template=sys.intern(str(header.values.get("tokenizer.chat_template", ""))),
        sees_images=has_projector(model),
    )


def has_projector(model: Model) -> bool:
    return any(map(gguf.is_projector, command.weights_named(model))) or bool(command.value_of(model, "--mmproj"))


def context_length(folder: Path, config: dict[str, Any], kind: str | None, options: dict[str, Any]) -> int | None:
    if kind in ("stt", "tts", "separation"):
        return None
    if given := _length(options.get("context_length")):
        return given
    parts = [config.get(key) for key in ("text_config", "llm_config", "language_config")] + [config]
    lengths = [_length(part.get(key)) for part in parts if isinstance(part, dict) for key in _LENGTH_KEYS]
    declared = [next(filter(None, lengths), None)]
    if kind in ("embedding", "rerank"):
        declared.append(_length(_read_optional(folder / "sentence_bert_config.json").get("max_seq_length")))
        declared.append(_length(_read_optional(folder / "tokenizer_config.json").get("model_max_length")))
    return min(filter(None, declared), default=None)


def capabilities(kind: str | None, details: Details) -> tuple[str, ...]:
    """In Ollama's words, which has none for speech or reranking."""
    is_text = kind in ("chat", "vlm")
    has = {
        "completion": is_text,
        "tools": is_text,  # a model with no format of its own is prompted, and held to a grammar
        "insert": is_text and details.fills_in,
        "vision": kind == "vlm" and details.sees_images,
        "thinking": is_text and bool(_THINKING.search(details.template)),
        "embedding": kind == "embedding",
    }
    return tuple(word for word in has if has[word])


def _length(value: Any) -> int | None:
    if isinstance(value, str) and value.isdecimal():  # an option in quotes, or from a variable
        value = float(value)
    return int(value) if type(value) in (int, float) and 1 <= value < _LONGEST_REAL_CONTEXT else None


def _read_optional(path: Path) -> dict[str, Any]:
    try:
        return weights.read_json(path)
    except (OSError, ValueError):
        return {}


def chat_template(folder: Path, tokenizer: dict[str, Any] | None = None) -> str:
    """`tokenizer` is its tokenizer_config.json, where that has been read already."""
    with contextlib.suppress(OSError):
        return (folder / "chat_template.jinja").read_text("utf-8", "replace")
    tokenizer = tokenizer or _read_optional(folder / "tokenizer_config.json")
    template = tokenizer.get("chat_template") or _read_optional(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):  # several by name, such as `default` and `tool_use`
        return "\n".join(str(each.get("template", "")) for each in template if isinstance(each, dict))
    return template if isinstance(template, str) else ""


def _count_parameters(files: list[Path], bits: int | None) -> Counter[str]:
    """By data type. MLX packs quantized weights into 32-bit words, beside scales and biases that aren't counted."""
    counts: Counter[str] = Counter()
    for path in files:
        for name, tensor in weights.tensors(path).items():
            if bits and name.endswith((".scales", ".biases")):
                continue
            size = math.prod(tensor.shape)
            counts[tensor.dtype] += size * 32 // bits if bits and tensor.dtype == "U32" else size
    return counts
