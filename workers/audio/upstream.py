"""Importing, loading and calling mlx-audio's models, whose `generate` methods agree on very little."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from workers.contract.protocol import LoadSpec
from workers.errors import ApiError
from workers.precision import widen
from workers.text.huggingface import govern_remote_code

# In steps, the deepest first, because a load can only cut in between two of them.
_COMMON_IMPORTS = (
    "mlx.nn",
    "huggingface_hub:snapshot_download",
    "mlx_audio.utils",
    "mlx_audio.quantization.modelopt",
    "mlx_audio.audio_io",
    "miniaudio",
    "concurrent.futures.thread",
    "transformers",
    "transformers.dynamic_module_utils",
    "transformers:PreTrainedTokenizerFast",
    "transformers:AutoConfig",
    "transformers:AutoTokenizer",
)
# Importing one of these downloads and loads a codec, which a spare must not hold.
_LOAD_ON_IMPORT = ("llama", "qwen3")


def import_each(names: Iterable[str]) -> Iterator[None]:
    """Import modules, or with `module:name` what a lazy module defers, yielding after each."""
    for name in names:
        module_name, _, attribute = name.partition(":")
        module = importlib.import_module(module_name)
        if attribute:
            getattr(module, attribute)
        if module_name.startswith("mlx_audio."):
            _evaluate_constants()
        yield


def _evaluate_constants() -> None:
    """Some modules build arrays on import. Left lazy, those could only be used on the thread that imported them."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("mlx_audio.")]
    mx.eval([value for module in modules for value in vars(module).values() if type(value) is mx.array])


def warm(category: str, architecture: str | None) -> Iterator[None]:
    yield from import_each([*_COMMON_IMPORTS, f"mlx_audio.{category}.utils", f"mlx_audio.{category}.models"])
    name = sys.modules[f"mlx_audio.{category}.utils"].MODEL_REMAPPING.get(architecture, architecture)
    if name in _LOAD_ON_IMPORT:
        return
    if name and name.isidentifier() and importlib.util.find_spec(f"mlx_audio.{category}.models.{name}"):
        yield from import_each([f"mlx_audio.{category}.models.{name}"])


def load(category: str, spec: LoadSpec, lazy: bool = False) -> Any:
    """With `lazy`, the weights are read after the model's post-load hook, not before it."""
    from mlx_audio.utils import get_model_name_parts

    # Many models pass `trust_remote_code=True` to transformers, whatever their caller wants.
    govern_remote_code(spec.trust_remote_code, {})
    folder = Path(spec.path)
    # Some architectures are known only by their repo's name, which a snapshot's path doesn't reliably give.
    name_parts = get_model_name_parts(spec.repo_id or folder.name)
    utils = importlib.import_module(f"mlx_audio.{category}.utils")
    model = utils.load_model(folder, lazy=lazy, model_name_parts=name_parts)
    read_weights(model, spec)
    return model


def read_weights(model: Any, spec: LoadSpec) -> None:
    if spec.float32:
        widen(model)
    mx.eval(model.parameters())


def family(model: Any) -> str:
    """The name of the model's package in mlx-audio, such as `whisper`."""
    return type(model).__module__.partition(".models.")[2].partition(".")[0]


def model_options(spec: LoadSpec) -> dict[str, Any]:
    return {name: value for name, value in spec.options.items() if name != "max_audio_seconds"}


def max_audio_seconds(spec: LoadSpec, default: float) -> float:
    return float(spec.options.get("max_audio_seconds", default))


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `function` names. Its `**kwargs` often lead to code that fails on an unknown one."""
    names = parameters(function)
    return {name: value for name, value in arguments.items() if name in names}


def generate(model: Any, subject: Any, arguments: Mapping[str, Any], stream: bool) -> Iterator[Any]:
    """The model's results: several if it streams or works in segments, and otherwise one."""
    started = False
    try:
        output = model.generate(subject, **{**arguments, **({"stream": True} if stream else {})})
        for result in output if isinstance(output, Iterator) else [output]:
            started = True
            yield result
    except (NotImplementedError, ValueError) as error:
        if started:
            raise
        if not stream:
            # This is how models reject a voice, a language or a missing reference.
            raise ApiError(f"The model refused the request: {str(error)[:1000]}", "refused_by_model") from error
    else:
        return
    # Several models have a `stream` parameter only to refuse it.
    yield from generate(model, subject, arguments, stream=False)
