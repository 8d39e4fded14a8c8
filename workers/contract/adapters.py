"""What a LoRA adapter's files say, in mlx-lm's layout or PEFT's, and whether they suit a model.

The router asks before it evicts anything, and the worker before it loads the adapter. Only headers are read.
"""

import json
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from workers.contract import safetensors
from workers.contract.safetensors import Tensor

T = TypeVar("T")

CONFIG_FILE, MLX_FILE, PEFT_FILE = FILES = "adapter_config.json", "adapters.safetensors", "adapter_model.safetensors"
MOST_CONFIG_BYTES = 2**20
# Files count as written once they have been left alone this long, and as damaged only after the longer time.
QUIET_SECONDS, DAMAGED_AFTER_SECONDS = 0.25, 2.0
MOST_WAIT_SECONDS = 30.0

_MLX_TENSOR = re.compile(r"(.+)\.lora_([ab])")
_PEFT_TENSOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
# Each library puts a model's layers under its own choice of these.
_WRAPPERS = re.compile(r"((base_model|model|language_model|text_model|transformer|backbone|thinker|llm)\.)*")
_NOT_SHARED = re.compile(r"^\w*(vis|audio|image|project|connector|embed|wte|wpe)|\.experts\.")
_FLOATS = ("F32", "F16", "BF16")
# With these, PEFT changes the base's own weights, or applies the adapter in another way.
_PEFT_VARIANTS = ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens", "arrow_config")
_PEFT_CHANGING_BASE = ("pissa", "olora", "corda", "loftq")


class BadAdapter(Exception):
    """Its message goes on from "the adapter can't be used: "."""


class NeedsOwnWorker(BadAdapter):
    """It may be sound, but it can't share a batch."""


class StillWritten(BadAdapter):
    pass


@dataclass(frozen=True)
class Lora:
    """One linear layer's change: its input times `down`, times `up`, times `scale`."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True)
class Description:
    file: Path
    layers: dict[str, Lora]  # by `layer_name`
    is_peft: bool  # whose matrices are stored transposed
    has_transposed_base: bool = False  # as GPT-2's checkpoint has

    def widths(self, name: str) -> tuple[int, int]:
        """Of a layer's input and output."""
        lora = self.layers[name]
        return (lora.down.shape[1], lora.up.shape[0]) if self.is_peft else (lora.down.shape[0], lora.up.shape[1])


Stamp = tuple[tuple[int, int, int], ...]


def layer_name(path: str) -> str:
    """The same for a layer whether transformers, PEFT, mlx-lm or mlx-vlm named it."""
    return _WRAPPERS.sub("", path, count=1)


def stamp(folder: Path) -> Stamp:
    """It changes whenever the adapter's files do."""
    stats = (path.stat() for name in FILES if (path := folder / name).is_file())
    return tuple((each.st_ino, each.st_size, each.st_ctime_ns) for each in stats)


def when_written(folder: Path, read: Callable[[], T]) -> tuple[T, Stamp]:
    """What `read` makes of files that nobody wrote to meanwhile. A trainer may be saving them just now. It blocks."""
    deadline = time.monotonic() + MOST_WAIT_SECONDS
    while time.monotonic() < deadline:
        before = stamp(folder)
        quiet_seconds = min((abs(time.time() - changed_ns / 1e9) for *_, changed_ns in before), default=math.inf)
        try:
            if quiet_seconds >= QUIET_SECONDS and (found := (read(), before))[1] == stamp(folder):
                return found
        except NeedsOwnWorker:
            raise
        except BadAdapter:
            if quiet_seconds >= DAMAGED_AFTER_SECONDS and before == stamp(folder):
                raise
        time.sleep(QUIET_SECONDS / 4)
    raise StillWritten("its files are still being written. Retry when that has ended")


def describe(folder: Path) -> Description:
    """Raises BadAdapter unless every weight in it can be applied."""
    if not folder.is_dir():
        raise BadAdapter(f"{folder} is not a folder")
    try:
        config = _read_config(folder / CONFIG_FILE)
        is_peft = "peft_type" in config or (folder / PEFT_FILE).is_file() > (folder / MLX_FILE).is_file()
        file = folder / (PEFT_FILE if is_peft else MLX_FILE)
        if is_peft and not file.exists() and file.with_suffix(".bin").exists():
            raise BadAdapter("its weights are a pickle, adapter_model.bin. Save it with safe_serialization=True")
        tensors = safetensors.read_whole(file)
        (_check_peft if is_peft else _check_mlx)(config)
        layers = {
            layer_name(path): _lora(path, pair, config, is_peft) for path, pair in _pairs(tensors, is_peft).items()
        }
    except FileNotFoundError as error:
        raise BadAdapter(f"{folder} lacks {Path(error.filename).name}") from None
    except (OSError, safetensors.Damaged) as error:
        raise BadAdapter(str(error)) from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, re.error) as error:
        raise BadAdapter(f"{folder / CONFIG_FILE} is no LoRA's configuration ({error!r})") from None
    if not layers or 2 * len(layers) != len(tensors):
        raise BadAdapter(f"{file} holds no weights, or two sets for one layer")
    return Description(file, layers, is_peft, bool(config.get("fan_in_fan_out")))


def check_suits(adapter: Description, widths: Mapping[str, tuple[int, int] | None]) -> None:
    """`widths` are those of the model's linear layers by `layer_name`, or None where they can't be told."""
    for name in adapter.layers:
        if name not in widths:
            raise BadAdapter(f"it was made for another model: this one has no layer {name}")
        if (theirs := widths[name]) not in (None, own := adapter.widths(name)):
            raise BadAdapter(f"it was made for another model: its {name} has the widths {own}, and this one's {theirs}")


def checkpoint_widths(folder: Path, is_transposed: bool = False) -> dict[str, tuple[int, int] | None]:
    """Those of a model's layers, from its files."""
    config = json.loads((folder / "config.json").read_bytes())
    quantization = config.get("quantization") or {}
    tensors = {name: each for file in folder.glob("*.safetensors") for name, each in safetensors.read(file).items()}
    widths: dict[str, tuple[int, int] | None] = {}
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        widths.setdefault(layer_name(path), None)
        if leaf == "weight" and len(tensor.shape) == 2:
            outputs, inputs = tensor.shape[::-1] if is_transposed else tensor.shape
            own = quantization[path] if isinstance(quantization.get(path), dict) else quantization
            if tensor.dtype in _FLOATS:
                widths[layer_name(path)] = (inputs, outputs)
            elif f"{path}.scales" in tensors and "group_size" in own:
                widths[layer_name(path)] = (tensors[f"{path}.scales"].shape[-1] * own["group_size"], outputs)
    return widths


def describe_for(folder: Path, model_folder: Path) -> Description:
    adapter = describe(folder)
    check_suits(adapter, checkpoint_widths(model_folder, adapter.has_transposed_base))
    return adapter


def _read_config(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return dict(json.loads(file.read(MOST_CONFIG_BYTES)))


def _check_mlx(config: Mapping[str, Any]) -> None:
    if (method := config.get("fine_tune_type", "lora")) != "lora":
        raise NeedsOwnWorker({"dora": "it is a DoRA", "full": "it is a full fine-tune"}.get(method, "it is no LoRA"))
    if "lora_parameters" not in config:
        raise NeedsOwnWorker("it is in neither mlx-lm's layout nor PEFT's")


def _check_peft(config: Mapping[str, Any]) -> None:
    if (method := str(config.get("peft_type", "LORA"))).upper() != "LORA":
        raise NeedsOwnWorker(f"it is of the type {method[:40]!r}, and no LoRA")
    if variant := next(filter(config.get, _PEFT_VARIANTS), None):
        raise NeedsOwnWorker("it is a DoRA" if variant == "use_dora" else f"it sets {variant}")
    if str(config.get("init_lora_weights")).lower().startswith(_PEFT_CHANGING_BASE):
        raise NeedsOwnWorker("its init_lora_weights changes the model's own weights")


def _pairs(tensors: Mapping[str, Tensor], is_peft: bool) -> dict[str, dict[str, Tensor]]:
    pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = (_PEFT_TENSOR if is_peft else _MLX_TENSOR).fullmatch(name)
        if not match or len(tensor.shape) != 2 or _NOT_SHARED.search(layer_name(name)):
            raise NeedsOwnWorker(f"it holds {name[:200]!r}, which is no LoRA of a plain linear language layer")
        if tensor.dtype not in _FLOATS or tensor.size_bytes != math.prod(tensor.shape) * (4 >> (tensor.dtype != "F32")):
            raise BadAdapter(f"its {name[:200]!r} doesn't hold floating-point numbers")
        pairs[match[1]][match[2].lower()] = tensor
    return pairs


def _lora(path: str, pair: Mapping[str, Tensor], config: Mapping[str, Any], is_peft: bool) -> Lora:
    if len(pair) < 2:
        raise BadAdapter(f"it has only one of the two matrices for {path[:200]!r}")
    down, up = pair["a"], pair["b"]
    if is_peft:
        rank = _for_layer(path, config.get("rank_pattern"), config["r"])
        alpha = _for_layer(path, config.get("alpha_pattern"), config["lora_alpha"])
        scale, ranks = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), (down.shape[0], up.shape[1])
    else:
        rank, scale = config["lora_parameters"]["rank"], config["lora_parameters"]["scale"]
        ranks = (down.shape[1], up.shape[0])
    if ranks != (rank, rank) or not math.isfinite(scale):
        raise BadAdapter(f"its weights for {path[:200]!r} don't match the rank and scale in its {CONFIG_FILE}")
    return Lora(down, up, float(scale))


def _for_layer(path: str, patterns: Mapping[str, Any] | None, default: Any) -> Any:
    """PEFT takes the first pattern that matches the end of a layer's name."""
    name = path.removeprefix("base_model.model.")
    return next((value for each, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({each})", name)), default)
