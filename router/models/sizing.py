"""What the scheduler and a worker are told of each model: its declared size, else the learned, else an estimate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from router import memory
from router.config import Config, ConfigError, Model
from router.config.document import Problem
from router.config.resolved import digest
from router.memory.learned import History, Learned
from router.models import blas
from router.models.locate import Located
from router.scheduler.events import Limits, Profile
from router.units import format_size
from workers.contract.kinds import KINDS

AUTO_BUDGET_SHARE = 0.75
WEIGHTS_FACTOR = 1.08  # for the tokenizer and the first activations
# What a worker takes beside its weights. Speech models bring phonemizers and codecs that aren't among those.
RUNTIME_MB = {"chat": 160, "vlm": 170, "stt": 190, "embedding": 150, "rerank": 150, "tts": 300, "separation": 300}
COMMAND_RUNTIME_MB = 70
ESTIMATE_ERROR = 0.15
GUESSED_LOAD_BYTES_PER_SECOND = 10**9


@dataclass(frozen=True)
class LoadPlan:
    """What a worker is to load."""

    model: Model
    located: Located
    fingerprint: str
    float32: bool
    expected_bytes: int


class Sizing:
    def __init__(self, config: Config, learned: Learned, located: Mapping[str, Located]) -> None:
        self._config, self._learned = config, learned
        self.budget_bytes = self._budget_bytes()
        self._pins = {name: located.get(name) for name, model in config.models.items() if model.entry.pinned}
        is_open = bool(config.allow_unlisted) or config.discover is not None
        self._can_use_spare = is_open or any(map(_uses_spare, config.models.values()))

    def _budget_bytes(self) -> float:
        if self._config.settings.memory_budget is not None:
            return self._config.settings.memory_budget
        share = int(memory.meter().system().total_bytes * AUTO_BUDGET_SHARE)
        return min(share, self._learned.working_set_bytes or share)

    def limits(self) -> Limits:
        settings = self._config.settings
        return Limits(
            max_resident=settings.max_resident_models or math.inf,
            budget_bytes=self.budget_bytes,
            pressure_threshold_bytes=settings.memory_pressure_threshold,
            policy=settings.eviction,
            fair_wait_seconds=settings.fair_wait,
            spares=settings.spare_workers if self._can_use_spare else 0,
            prefetch=settings.prefetch,
        )

    def float32(self, model: Model, located: Located) -> bool:
        room = self.budget_bytes
        for name, files in self._pins.items():
            if name != model.name:
                room -= self._config.models[name].entry.memory or (_estimate(files, True) if files else 0)
        fits = _estimate(located, True) <= min(room, model.entry.memory_limit, model.entry.memory or math.inf)
        return blas.wants_float32(model, located.kind, fits)

    def fingerprint(self, model: Model, located: Located) -> str:
        return digest(model.identity, located.kind, located.weights.stamp, self.float32(model, located))

    def loaded_bytes(self, model: Model, located: Located) -> int:
        """What it holds once it is ready."""
        history = self._learned.histories.get(self.fingerprint(model, located))
        return model.entry.memory or (history.least_bytes if history else self._sizes(model, located, None)[1] or 0)

    def pinned_bytes(self) -> dict[str, int]:
        models = self._config.models
        return {name: self.loaded_bytes(models[name], files or Located()) for name, files in self._pins.items()}

    def profile(self, model: Model, located: Located | None, foreseen: Located | None = None) -> Profile:
        """`foreseen` is what a download would bring."""
        entry = model.entry
        history = self._learned.histories.get(self.fingerprint(model, located)) if located else None
        least, expected = self._sizes(model, located or foreseen, history)
        if foreseen and expected and not located:
            # One on disk gets its try if its weights fit, but a download isn't worth so slim a chance.
            least = max(least, int((1 - ESTIMATE_ERROR) * expected))
        by_kind = KINDS[located.kind].max_concurrency if located and located.kind else 0
        weight_bytes = located.weights.size_bytes if located else 0
        return Profile(
            name=model.name,
            revision=f"{model.revision}:{located.kind if located else None}",
            fetched=located is not None and _is_ready(model, located),
            expected_bytes=expected,
            least_bytes=least,
            declared=entry.memory is not None,
            limit_bytes=entry.memory_limit,
            load_seconds=history.load_seconds if history else 1 + weight_bytes / GUESSED_LOAD_BYTES_PER_SECOND,
            pinned=entry.pinned,
            preload=entry.preload,
            uses_spare=_uses_spare(model),
            idle_ttl_seconds=entry.idle_ttl,
            max_concurrency=(by_kind if entry.max_concurrency is None else entry.max_concurrency) or math.inf,
            max_queue=entry.max_queue,
            queue_timeout_seconds=entry.queue_timeout,
            load_timeout_seconds=entry.load_timeout,
            drain_timeout_seconds=entry.drain_timeout,
            priority=entry.priority,
        )

    def check_pins(self) -> None:
        sizes = {name: self.profile(self._config.models[name], files).least_bytes for name, files in self._pins.items()}
        if sum(sizes.values()) > self.budget_bytes:
            each = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())
            key = ("models", list(sizes)[-1], "pinned")
            message = (
                f"the pinned models need {format_size(sum(sizes.values()))} ({each}), but the budget is "
                f"{format_size(self.budget_bytes)}. Raise memory_budget, or pin fewer"
            )
            raise ConfigError(Problem(key, message).describe(self._config.document.place(key)))

    def _sizes(self, model: Model, located: Located | None, history: History | None) -> tuple[int, int | None]:
        """The least that it needs, and what to expect."""
        if model.entry.memory:
            return model.entry.memory, model.entry.memory
        if history:
            return history.least_bytes, history.expected_bytes(model.entry.pinned)
        if located and located.weights.size_bytes:
            return located.weights.size_bytes, _estimate(located, self.float32(model, located))
        return 0, None


def _is_ready(model: Model, located: Located) -> bool:
    return not (located.damage or located.to_fetch or (model.builtin and located.kind is None))


def _estimate(located: Located, float32: bool) -> int:
    weights = located.weights
    size_bytes, half_bytes = weights.size_bytes, weights.half_precision_bytes
    if located.kind is None:
        return int(size_bytes * WEIGHTS_FACTOR) + located.cache_bytes + COMMAND_RUNTIME_MB * 10**6
    if float32:
        size_bytes += half_bytes
    elif located.architecture == "whisper" and located.details.quantization == "F32":  # mlx-audio halves it
        size_bytes = (size_bytes + half_bytes) // 2
    return int(size_bytes * WEIGHTS_FACTOR) + RUNTIME_MB[located.kind] * 10**6


def _uses_spare(model: Model) -> bool:
    return model.builtin and not model.entry.env and blas.is_wanted(model)
