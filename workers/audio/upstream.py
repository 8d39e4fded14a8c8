"""Importing, loading and calling mlx-audio's models, whose `generate` methods agree on very little."""

import importlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from workers.contract import speech
from workers.contract.protocol import LoadSpec
from workers.media.sound import Samples
from workers.runtime.errors import WorkerError
from workers.runtime.folders import plain_folder
from workers.runtime.precision import read_wide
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


def patch(owner: Any, name: str, replace: Callable[[Any], Any]) -> None:
    """Swap an attribute for `replace(attribute)`. If it is gone the load fails, rather than go on unpatched."""
    if not hasattr(owner, name):
        where = getattr(owner, "__name__", type(owner).__name__)
        raise LookupError(f"{where} has no `{name}`. Install the versions of its libraries that mlx-swap requires.")
    setattr(owner, name, replace(getattr(owner, name)))


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name, None)
    patch(owner, name, lambda _: value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def describe(spec: LoadSpec) -> tuple[Path, dict[str, Any], str]:
    """A model's folder, config and name, as `workers.contract.speech` takes them."""
    folder = Path(spec.path)
    return folder, json.loads((folder / "config.json").read_bytes()), speech.own_name(spec.repo_id, folder)


def prepare(spec: LoadSpec) -> Path:
    """Check what the router has checked, since files may have changed. Returns the folder to give to mlx-audio."""
    if cause := speech.why_not(spec.kind, *describe(spec), spec.options):
        raise ValueError(cause)
    # Many models pass `trust_remote_code=True` to transformers, whatever their caller wants.
    govern_remote_code(spec.trust_remote_code, {})
    return plain_folder(spec.path, spec)


def load(spec: LoadSpec, lazy: bool = False) -> Any:
    """With `lazy`, the weights are read after the model's post-load hook, not before it."""
    from mlx_audio.utils import get_model_name_parts

    # Some architectures are known only by their repo's name, which a snapshot's path doesn't reliably give.
    name_parts = get_model_name_parts(speech.own_name(spec.repo_id, Path(spec.path)))
    utils = importlib.import_module(f"mlx_audio.{spec.kind}.utils")
    model = utils.load_model(prepare(spec), lazy=lazy, model_name_parts=name_parts)
    read_weights(model, spec)
    return model


def read_weights(model: Any, spec: LoadSpec) -> None:
    if spec.float32:
        read_wide(model)
    mx.eval(model.parameters())


def family(model: Any) -> str:
    """The name of the model's package in mlx-audio, such as `whisper`."""
    return type(model).__module__.partition(".models.")[2].partition(".")[0]


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `function` names. Its `**kwargs` often lead to code that fails on an unknown one."""
    names = parameters(function)
    return {name: value for name, value in arguments.items() if name in names}


def tolerated(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """All of the arguments if `function` has `**kwargs`, and otherwise those that it names."""
    takes_any = any(each.kind is inspect.Parameter.VAR_KEYWORD for each in parameters(function).values())
    return dict(arguments) if takes_any else accepted(function, arguments)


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
            raise WorkerError(f"The model refused the request: {str(error)[:1000]}", "refused_by_model") from error
    else:
        return
    # Several models have a `stream` parameter only to refuse it.
    yield from generate(model, subject, arguments, stream=False)


def stopped_short(limit: int, piece: str, advice: str) -> WorkerError:
    message = f"The model stopped at its limit of {limit:,} tokens before the end of {piece}. {advice}"
    return WorkerError(message, "output_limit_reached", 422)


def to_samples(audio: Any) -> Samples:
    """Mono float32, from an array of any float type and layout."""
    # NumPy has no bfloat16.
    wide = mx.array(audio).astype(mx.float32)
    # Left to NumPy, the evaluation would hold the GIL.
    mx.eval(wide)
    samples = np.atleast_1d(np.array(wide).squeeze())
    if samples.ndim > 1 and samples.size:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    return samples.reshape(-1)
