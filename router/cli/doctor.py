"""`mlx-swap doctor`: what this machine is, and whether the router's promises hold on it."""

import asyncio
import contextlib
import importlib.metadata
import json
import platform
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import typer
from typer import Option

from router import memory
from router.cli import checkup, naming, options, pull
from router.cli.checkup import NOISE_BYTES, Conversation, Eviction, LongPrompt, Outcome
from router.cli.terminal import duration, fail, failing_on, say, size, table
from router.config import Config, ConfigError, Model, Sources, load
from router.errors import ApiError
from router.memory.learned import Learned, state_folder
from router.models import blas
from router.models.hub_listing import DownloadFailed
from router.models.locate import Unusable, locate
from router.models.sizing import Sizing
from router.models.sources import hub
from workers.contract import backends
from workers.contract.installing import install_step

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBE_SECONDS = 120
# A worker's growth may pass its estimate by this share of it, and this much more.
ESTIMATE_SLACK_SHARE = 0.1
ESTIMATE_SLACK_BYTES = 50 * 10**6
MOST_READ_AGAIN_TOKENS = 255
_PACKAGES = ("mlx-swap", "mlx", "mlx-audio", "mlx-lm", "mlx-vlm")
_EXTRAS = {"vlm": "vision, embedding and rerank models", "kokoro": "Kokoro"}
_PROBE = """
import json, mlx.core as mx
mx.eval(mx.ones(4) + 1)
info = mx.device_info() if mx.metal.is_available() else {}
device = info.get("device_name") or mx.default_device().type.name
print(json.dumps({"device": device, "working_set_bytes": info.get("max_recommended_working_set_size")}))
"""


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    message: str


def doctor(
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="A hub id, a folder, or a name in the registry.")
    ] = SMALL_MODEL,
    tokens: Annotated[
        int | None,
        Option("--tokens", metavar="N", min=500, max=10**6, help="The long prompt. Default 8000, or 2000 on a CPU."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, and the progress on standard error.")] = False,
    config: options.Registry = None,
) -> None:
    """Check on this machine that memory is estimated well and comes back, and that a conversation outlasts a swap."""
    with failing_on(ConfigError, ApiError):
        registry = load(Sources(config.expanduser() if config else None, no_auth=True))
        chosen = naming.choose(registry, model)
    if chosen.entry.url:
        fail(f"{model!r} is a `url` model, which has no process here to measure.")
    machine = _describe_machine(registry)
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        table(list(_machine_rows(machine)))
        say()
        outcome, checks = _examine(registry, chosen, tokens, machine["mlx"]["error"])
    is_ok = all(check.ok for check in checks)
    if as_json:
        found = asdict(outcome) if outcome else dict.fromkeys(Outcome.__annotations__)
        report = {"ok": is_ok, "checks": list(map(asdict, checks)), "machine": machine, "model": chosen.name, **found}
        typer.echo(json.dumps(report, indent=2))
    else:
        if outcome:
            say()
            table(list(eviction_rows(outcome.eviction)))
            say()
        for check in checks:
            say(f"{'OK' if check.ok else 'FAILED'}: {check.message}", err=outcome is None)
    raise typer.Exit(0 if is_ok else 1)


def _examine(
    registry: Config, model: Model, tokens: int | None, mlx_error: str | None
) -> tuple[Outcome | None, list[Check]]:
    if mlx_error and model.builtin:
        message = "MLX doesn't run here. It needs macOS on Apple silicon with an arm64 Python, or Linux."
        return None, [Check("device", False, message)]
    try:
        if locate(model) is None:
            model = pull.fetch(registry, model)
        outcome = asyncio.run(checkup.run(registry, model, tokens, say))
    except (Unusable, DownloadFailed, ApiError, ConfigError) as error:
        return None, [Check("model", False, f"{model.name} could not be tried: {error}")]
    checks = [check_device(outcome.device, sys.platform)] if model.builtin else []
    checks.append(check_eviction(outcome.eviction))
    if outcome.long_prompt:
        checks.append(check_estimate(outcome.long_prompt))
        if outcome.conversation:
            checks.append(check_conversation(outcome.long_prompt, outcome.conversation))
    return outcome, checks


def check_device(device: str | None, system: str) -> Check:
    message = f"the model ran on the {device.upper()}." if device else "the worker didn't say where the model ran."
    if system == "darwin" and device == "cpu":
        return Check("device", False, f"{message} MLX finds no Metal device, so every model will be slow.")
    return Check("device", device is not None, message)


def check_eviction(eviction: Eviction) -> Check:
    """Memory in use moves so much that it only earns a remark. Wired memory is steadier, and can be lost for good."""
    before, loaded, evicted = eviction.before, eviction.loaded, eviction.evicted
    if not loaded.worker_bytes:
        return Check("eviction", False, "the worker's memory can't be read here, so the budget would not hold.")
    if evicted.processes:
        return Check("eviction", False, f"the worker outlived its eviction, and holds {size(evicted.worker_bytes)}.")
    if missing := eviction.missing_wired_bytes:
        message = f"the worker has gone, but {size(missing)} of wired memory has not come back."
        advice = "Try again with other GPU programs idle. If it repeats, set `wire_memory: false` in the registry."
        return Check("eviction", False, f"{message} {advice}")
    message = f"the worker has gone, and with it the {size(loaded.worker_bytes)} that it held."
    if before.wired_bytes is not None:
        has_risen = (loaded.wired_bytes or 0) - before.wired_bytes > NOISE_BYTES
        message += " Wired memory came back." if has_risen else " Wired memory hardly rose: try a larger --model."
    if missing := eviction.missing_used_bytes:
        message += f" The system uses {size(missing)} more than before, which may be other programs' doing."
    return Check("eviction", True, message)


def check_estimate(prompt: LongPrompt) -> Check:
    estimated, measured = prompt.estimated_bytes - prompt.idle_bytes, prompt.measured_bytes - prompt.idle_bytes
    message = f"reading {prompt.tokens:,} tokens was estimated to take {_megabytes(estimated)}, and took "
    message += f"{_megabytes(measured)}."
    if measured > estimated * (1 + ESTIMATE_SLACK_SHARE) + ESTIMATE_SLACK_BYTES:
        return Check("estimate", False, f"{message} Long prompts can pass memory_budget here, so leave it a margin.")
    return Check("estimate", True, message)


def check_conversation(first: LongPrompt, conversation: Conversation) -> Check:
    resumed, afresh = conversation.resumed, conversation.afresh
    message = (
        f"after the eviction, the next turn reused {resumed.cached_tokens:,} of its {resumed.prompt_tokens:,} tokens "
        f"and took {duration(resumed.seconds)}, against {duration(afresh.seconds)} afresh."
    )
    if not resumed.cached_tokens or resumed.cached_tokens < first.tokens - MOST_READ_AGAIN_TOKENS:
        advice = "The disk may be full, or the model one of the few that keep no prompt cache."
        return Check("conversation", False, f"{message} {advice}")
    if resumed.text == afresh.text:
        return Check("conversation", True, f"{message} Its text was the same.")
    # In half precision, where a prompt's steps fall can turn a near tie.
    return Check("conversation", True, f"{message} Its text was {resumed.text!r}, and afresh {afresh.text!r}.")


def eviction_rows(eviction: Eviction) -> Iterator[list[str]]:
    readings = (eviction.before, eviction.loaded, eviction.evicted)
    yield ["", "BEFORE", "LOADED", "EVICTED"]
    yield ["worker processes", *(str(each.processes) for each in readings)]
    yield ["worker memory", *(_megabytes(each.worker_bytes) for each in readings)]
    yield ["system memory in use", *(_megabytes(each.used_bytes) for each in readings)]
    if eviction.before.wired_bytes is not None:
        yield ["system wired memory", *(_megabytes(each.wired_bytes or 0) for each in readings)]


def _megabytes(size_bytes: int) -> str:
    """In gigabytes, a small model would hardly show."""
    return f"{size_bytes / 10**6:,.0f} MB"


def _describe_machine(config: Config) -> dict[str, Any]:
    mlx = {"device": None, "working_set_bytes": None, "error": None} | _ask_mlx()
    system, learned = memory.meter().system(), Learned(state_folder())
    learned.working_set_bytes = mlx["working_set_bytes"]
    budget_bytes = Sizing(config, learned, {}).budget_bytes
    name = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else f"{platform.system()} {platform.release()}"
    found = ((package, next(iter(importlib.metadata.distributions(name=package)), None)) for package in _PACKAGES)
    return {
        "platform": f"{name}, {platform.machine()}, Python {platform.python_version()}",
        "packages": {package: each.version for package, each in found if each},
        "mlx": mlx,
        "openblas": blas.openblas() if sys.platform == "linux" else None,
        "total_bytes": system.total_bytes,
        "available_bytes": system.available_bytes,
        "budget_bytes": int(budget_bytes) if budget_bytes < float("inf") else None,
        "budget_is_auto": config.settings.memory_budget is None,
        "extras": {extra: backends.has_extra(extra) for extra in _EXTRAS},
        "model_cache": str(hub.cache_folder()),
        "state": str(state_folder()),
    }


def _ask_mlx() -> dict[str, Any]:
    """In another process, which a broken installation may crash."""
    command = [sys.executable, "-P", "-c", _PROBE]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {PROBE_SECONDS} s"}
    if probe.returncode:
        return {"error": probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"}
    return dict(json.loads(probe.stdout.splitlines()[-1]))


def _machine_rows(machine: dict[str, Any]) -> Iterator[tuple[str, str]]:
    mlx = machine["mlx"]
    yield "platform", machine["platform"]
    yield "packages", ", ".join(f"{package} {version}" for package, version in machine["packages"].items())
    if mlx["working_set_bytes"]:
        yield "device", f"{mlx['device']}, with a Metal working set of {size(mlx['working_set_bytes'])}"
    else:
        yield "device", f"MLX fails: {mlx['error']}" if mlx["error"] else f"{mlx['device']}, without Metal"
    if sys.platform == "linux" and mlx["device"] == "cpu":
        yield "OpenBLAS", machine["openblas"] or "not found. Models run many times faster with libopenblas0-pthread"
    yield "memory", f"{size(machine['total_bytes'])}, of which {size(machine['available_bytes'], 'none')} is available"
    yield "budget", size(machine["budget_bytes"], "off") + (" (auto)" if machine["budget_is_auto"] else "")
    for extra, use in _EXTRAS.items():
        missing = f"not installed. For {use}, run: {install_step(extra)}"
        yield f"{extra} extra", "installed" if machine["extras"][extra] else missing
    yield "model cache", machine["model_cache"]
    yield "state", machine["state"]
