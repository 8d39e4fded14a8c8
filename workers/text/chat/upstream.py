"""What the chat API borrows from mlx-lm and mlx-vlm: tool-call parsers, and templates that are written in code.

None of it is documented. Each name is looked up plainly, so that its loss is an error, and a contract test uses each.
"""

import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mlx_lm import tokenizer_utils, tool_parsers, utils

from workers.runtime.errors import WorkerError
from workers.text.chat.markup import CallFormat, Edges, Section

VIDEO_FRAMES = 16
_SECTIONS: dict[str, Section] = {"normal": "text", "reasoning": "reasoning", "tool": "call", "header": "header"}
_LM_PARSERS, _VLM_PARSERS = "mlx_lm.tool_parsers", "mlx_vlm.tools.parsers"
_PARSERS = frozenset(module.name for module in pkgutil.iter_modules(tool_parsers.__path__))

Render = Callable[..., str]


def warm(kind: str, architecture: str | None) -> Iterator[object]:
    for name in _PARSERS:
        yield import_module(f"{_LM_PARSERS}.{name}")
    if kind == "vlm":
        yield import_module("mlx_vlm.tools")
        with suppress(ValueError):  # `settings` imports mlx-lm's module for the architecture, if there is one
            yield architecture and utils._get_classes({"model_type": architecture})


def settings(tokenizer: Any, folder: str) -> dict[str, Any]:
    """The tokenizer's configuration, over mlx-lm's defaults for the architecture."""
    return {**(utils._tokenizer_defaults(Path(folder)) or {}), **tokenizer.init_kwargs}


def call_format(template: str, added: Mapping[str, int], declared: str | None, processor: Any) -> CallFormat | None:
    """`processor` is given where mlx-vlm is installed, which knows a few more formats than mlx-lm."""
    described = SimpleNamespace(chat_template=template, get_vocab=lambda: added)
    name, package = declared or tokenizer_utils._infer_tool_parser(described), _LM_PARSERS
    if processor is not None and not declared:
        described.tool_parser_type = getattr(processor, "tool_parser_type", None)
        other = import_module("mlx_vlm.tools")._infer_tool_parser_from_processor(described)
        if other and (name is None or other not in _PARSERS):
            name, package = other, _VLM_PARSERS
    return None if name is None else _format_in(package, name)


def named_call_format(name: str, kind: str) -> CallFormat:
    """The format that a request names. Only on `vlm` is mlx-vlm sure to be installed."""
    packages = dict.fromkeys(_PARSERS, _LM_PARSERS)
    if kind == "vlm":
        modules = pkgutil.iter_modules(import_module(_VLM_PARSERS).__path__)
        packages = {module.name: _VLM_PARSERS for module in modules} | packages
    if name not in packages:
        raise WorkerError(f"Set `tool_parser` to one of {', '.join(sorted(packages))}.")
    return _format_in(packages[name], name)


def _format_in(package: str, name: str) -> CallFormat:
    module = import_module(f"{package}.{name}")
    return CallFormat(name, module.tool_call_start, module.tool_call_end or "", module.parse_tool_call)


def coded_template(name: str) -> Render:
    render: Render = import_module(f"mlx_lm.chat_templates.{name}").apply_chat_template
    return render


def header_edges(name: str) -> Edges:
    """The markers of the headers that a model writes, which mlx-lm keeps beside its templates."""
    module = import_module(f"mlx_lm.chat_templates.{name}")
    edges: Edges = {}
    for source, pairs in getattr(module, "RESPONSE_FORMAT", {}).get("transitions", {}).items():
        edges[_SECTIONS[source]] = {marker: "opening" if to == "normal" else _SECTIONS[to] for marker, to in pairs}
    return edges


def thinking_variable(tokenizer: Any) -> tuple[str, bool]:
    """The name under which a template takes `enable_thinking`, and whether the tokenizer renders prompts in code."""
    name, in_code = tokenizer_utils._infer_thinking_kwarg(tokenizer)
    return name, in_code


def render_with_media(processor: Any, config: Mapping[str, Any], messages: list[Any], **variables: Any) -> str:
    """mlx-vlm knows where each model wants the placeholders of its media."""
    prompt = import_module("mlx_vlm.prompt_utils").apply_chat_template(processor, dict(config), messages, **variables)
    return str(prompt["content"] if isinstance(prompt, dict) else prompt)


def video_frames(processor: Any, videos: Sequence[str]) -> list[Any]:
    """Still images to stand for the videos, or none if the model watches video itself."""
    resolve = import_module("mlx_vlm.generate.video").resolve_video_inputs
    return list(resolve(processor, videos, fps=2.0, max_frames=VIDEO_FRAMES).images)
