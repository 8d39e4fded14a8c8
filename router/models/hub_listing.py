"""Asking the hub what a repo holds and which of that to fetch, and putting the hub's refusals into words."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, TypeVar

from router.config import Model
from router.models import llama_cpp, quants
from router.models.weights import MLX_SUFFIXES
from workers.contract import adapters

if TYPE_CHECKING:
    from huggingface_hub import HfApi

T = TypeVar("T")

NO_SUCH_MODEL = "the hub has no such model. Check the name, or set HF_TOKEN if it is private"
MOST_FILES = 5000
ANSWER_SECONDS = 30
_SMALL = (".json", ".jsonl", ".txt", ".model", ".tiktoken", ".jinja", ".yaml", ".wav", ".vocab", ".spm")
_CARD = "README.md"  # it names a speech model's languages, and the licence
_OTHER_RUNTIMES = {"onnx", "openvino", "original", "coreml", "gguf"}
_PARALLEL_QUESTIONS = 8
_RETRY_PAUSES_SECONDS = (0.1, 1.0)


class DownloadFailed(Exception):
    pass


class Gated(DownloadFailed):
    pass


class HubAway(DownloadFailed):
    """No other repo would fare better."""


@dataclass(frozen=True)
class Order:
    repo_id: str
    revision: str | None = None
    with_code: bool = False
    quant: str | None = None
    prefers_gguf: bool = False  # where the repo has weights for MLX too
    only: tuple[str, ...] = ()  # these files, in place of the model
    is_adapter: bool = False  # its repo often holds a training run's other checkpoints too

    @classmethod
    def of(cls, model: Model) -> "Order":
        assert model.hub
        name = model.hub
        return cls(name.repo_id, name.revision, model.entry.trust_remote_code, name.quant, llama_cpp.is_served(model))


@dataclass(frozen=True)
class Listing:
    commit: str
    sizes: dict[str, int]  # of the files that may be wanted
    quants: list[str] = field(default_factory=list)  # the stems of the GGUF models that may be meant, the best first
    is_only_gguf: bool = False
    licence: str | None = None
    is_gated: bool = False
    closed: str | None = None  # why its files can't be read
    # Of a GGUF model, in whose header they stand behind megabytes of vocabulary.
    parameter_count: int = 0
    template: str = ""

    def files_of(self, stem: str | None) -> list[str]:
        """All that one model needs. A GGUF's first shard is first."""
        if stem is None:
            return list(self.sizes)
        return [*quants.models(self.sizes)[stem], *filter(None, [quants.projector(self.sizes)])]


def wanted_files(names: list[str], with_code: bool) -> list[str]:
    suffixes = MLX_SUFFIXES + _SMALL + (_CARD,) + ((".py",) if with_code else ())
    names = [name for name in names if name.endswith(suffixes) and PurePosixPath(name).parts[0] not in _OTHER_RUNTIMES]
    if any(name.startswith("model") and name.endswith(".safetensors") for name in names):
        names = [name for name in names if not name.startswith("consolidated")]
    return names


def list_files(api: "HfApi", order: Order) -> Listing:
    from huggingface_hub import hf_hub_url

    info = api.model_info(order.repo_id, revision=order.revision, files_metadata=True, timeout=ANSWER_SECONDS)
    if not re.fullmatch(r"[0-9a-f]{40,64}", info.sha or ""):
        raise DownloadFailed("the hub did not say which commit it has")
    listed = {file.rfilename: file.size for file in info.siblings or []}
    names, ggufs, stems = wanted_files(list(listed), order.with_code), quants.models(listed), []
    has_mlx_weights = any(name.endswith(MLX_SUFFIXES) for name in names)
    if order.is_adapter:
        if len(names := [name for name in names if name in adapters.FILES]) < 2:
            raise DownloadFailed(f"it is no adapter: it lacks {adapters.CONFIG_FILE}, or weights in safetensors")
    elif order.quant or (ggufs and (order.prefers_gguf or not has_mlx_weights)):
        try:
            stems = quants.candidates(ggufs, order.quant)
        except LookupError as error:
            raise DownloadFailed(str(error)) from None
        names = [name for stem in stems for name in ggufs[stem]] + list(filter(None, [quants.projector(listed)]))
    elif not has_mlx_weights:
        raise DownloadFailed("it has no weights for MLX and no GGUF. Look for a conversion with `mlx-swap search`")
    _check_names(names)

    def size_of(name: str) -> int:
        url = hf_hub_url(order.repo_id, name, revision=info.sha, endpoint=api.endpoint)
        if (size_bytes := listed[name]) is not None:
            return size_bytes
        return retried(lambda: api.get_hf_file_metadata(url=url)).size or 0  # a mirror may list no sizes

    with ThreadPoolExecutor(_PARALLEL_QUESTIONS) as threads:
        sizes = dict(zip(names, threads.map(size_of, names), strict=True))
    licences = (tag.removeprefix("license:") for tag in info.tags or () if tag.startswith("license:"))
    declared = info.card_data and (info.card_data.get("license_name") or info.card_data.get("license"))
    header = info.gguf or {}
    return Listing(
        commit=str(info.sha),
        sizes=sizes,
        quants=stems,
        is_only_gguf=not has_mlx_weights,
        licence=declared if isinstance(declared, str) else next(licences, None),
        is_gated=bool(info.gated),
        parameter_count=int(header.get("total") or 0),
        template=str(header.get("chat_template") or ""),
    )


def retried(ask: Callable[[], T]) -> T:
    """For one of many questions to a hub that has answered before, so that one broken connection doesn't end them all.

    The client's own retry won't do here: it closes the connections of the other threads.
    """
    for pause_seconds in _RETRY_PAUSES_SECONDS:
        try:
            return ask()
        except Exception as error:
            if type(error).__name__ not in ("ConnectError", "ReadError", "RemoteProtocolError"):
                raise
        time.sleep(pause_seconds)
    return ask()


def _check_names(names: list[str]) -> None:
    if len(names) > MOST_FILES:
        raise DownloadFailed(f"it has over {MOST_FILES:,} files")
    for name in names:
        if not name.isprintable() or "\\" in name or {"", ".", ".."} & set(name.split("/")):
            raise DownloadFailed(f"it has a file whose name could lead outside the cache: {name[:200]!r}")


def authorization(api: "HfApi") -> dict[str, str]:
    """The headers for asking for a part of a file."""
    from huggingface_hub import get_token

    token = api.token or get_token()
    return {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})


@contextlib.contextmanager
def explaining(order: Order | None = None) -> Iterator[None]:
    """Raises DownloadFailed, with what to do, for whatever fails in the block."""
    from huggingface_hub import errors

    try:
        yield
    except DownloadFailed:
        raise
    except errors.GatedRepoError as error:
        page = f"huggingface.co/{order.repo_id if order else ''}"
        raise Gated(f"it is gated. Accept its terms at {page}, and run `hf auth login` or set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        advice = "The Files tab of its page lists its branches and tags"
        raise DownloadFailed(f"it has no revision {order and order.revision!r}. {advice}") from error
    except errors.RepositoryNotFoundError as error:
        raise DownloadFailed(NO_SUCH_MODEL) from error
    except errors.OfflineModeIsEnabled as error:
        raise HubAway("HF_HUB_OFFLINE is set, so the hub was not asked. Unset it") from error
    except Exception as error:
        raise _other_failure(error) from error


def _other_failure(error: BaseException) -> DownloadFailed:
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    reason = error.__cause__ if type(error).__name__ == "LocalEntryNotFoundError" and error.__cause__ else error
    status = getattr(getattr(reason, "response", None), "status_code", None)
    if status == 401:
        return HubAway("the hub refused the token. Set a valid HF_TOKEN, or run `hf auth login --force`")
    if status == 429:
        return HubAway("the hub's rate limit was reached. Wait five minutes, or set HF_TOKEN for a higher limit")
    # By name, since the hub's client has changed its HTTP library between versions.
    if type(reason).__name__ in ("ConnectError", "ConnectTimeout", "ReadTimeout", "ProxyError"):
        return HubAway(f"the hub can't be reached ({cause}). Check the network, and HF_ENDPOINT and HTTPS_PROXY")
    return DownloadFailed(cause)
