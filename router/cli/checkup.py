"""`doctor`'s experiment: the router's own pool loads a model, gives it work and evicts it, watched from outside.

The pool has no port and learns sizes into a folder of its own, so a router that is running notices nothing.
"""

import asyncio
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from router import memory
from router.config import Config, Model
from router.config.schema import Settings
from router.errors import ApiError
from router.journal import Journal, What
from router.memory.learned import Learned
from router.pool.lease import Lease
from router.pool.monitor import running
from router.pool.pool import Pool
from router.scheduler import events

NOISE_BYTES = 100 * 10**6  # in the system's figures, which every other program moves too
PROMPT_TOKENS = {"gpu": 8000, "cpu": 2000}
SAMPLE_SECONDS = 0.02
SETTLE_SECONDS = 15.0  # the system's figures can lag behind an exit
_TURN_TOKENS = 200  # left free in the context, for the template and the turns after the long one
_ANSWER_TOKENS = 8
_NO_TIMEOUT = aiohttp.ClientTimeout()  # the pool ends a request that stalls
_CHAT = "/v1/chat/completions"
_CACHE_OPTIONS = ("prompt_cache_bytes", "prompt_cache_size")  # either is 0 to turn the cache off

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Reading:
    processes: int
    worker_bytes: int
    used_bytes: int
    wired_bytes: int | None = None


@dataclass(frozen=True)
class Eviction:
    before: Reading
    loaded: Reading
    evicted: Reading

    @property
    def missing_used_bytes(self) -> int:
        return _missing(self.before.used_bytes, self.loaded.used_bytes, self.evicted.used_bytes)

    @property
    def missing_wired_bytes(self) -> int:
        return _missing(self.before.wired_bytes or 0, self.loaded.wired_bytes or 0, self.evicted.wired_bytes or 0)

    @property
    def is_settled(self) -> bool:
        return not (self.evicted.processes or self.missing_wired_bytes or self.missing_used_bytes)


@dataclass(frozen=True)
class LongPrompt:
    """Sizes are of the whole worker."""

    tokens: int
    idle_bytes: int
    estimated_bytes: int  # the most that it asked the router for
    measured_bytes: int  # the most that the system saw


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    cached_tokens: int
    seconds: float
    text: str


@dataclass(frozen=True)
class Conversation:
    """The turn after the long prompt, twice."""

    resumed: Answer  # by the worker that followed the eviction
    afresh: Answer


@dataclass(frozen=True)
class Outcome:
    device: str | None  # None for a `command`
    eviction: Eviction
    long_prompt: LongPrompt | None = None  # only for a built-in language model
    conversation: Conversation | None = None  # nor where the entry turns the cache or the store off


class _WatchedPool(Pool):
    """A charge rises to whatever is measured, so only the worker's own wishes show what it estimated."""

    most_wanted_bytes = 0

    def dispatch(self, event: events.Event) -> None:
        if isinstance(event, events.Wants):
            self.most_wanted_bytes = max(self.most_wanted_bytes, event.size_bytes)
        super().dispatch(event)


async def run(registry: Config, model: Model, tokens: int | None, tell: Callable[[str], None]) -> Outcome:
    """Raises ApiError if the model doesn't load or answer."""
    entry = model.entry.model_copy(update={"pinned": False, "preload": False, "idle_ttl": float("inf")})
    # With no spare, no worker is there before or after. Pressure would end the experiment early.
    own = {"models": {model.name: entry}, "spare_workers": 0, "memory_pressure_threshold": float("inf")}
    settings = Settings().model_copy(update={**own, "memory_budget": registry.settings.memory_budget})
    journal = Journal()
    journal.listeners.append(lambda each: None if each.type is What.LOAD_FAILED else tell(each.message))
    with tempfile.TemporaryDirectory(prefix="mlx-swap-doctor-") as folder:
        pool = _WatchedPool(Config(settings, registry.path), Learned(Path(folder)), journal)
        async with running(pool):
            return await _Experiment(pool, model.name, tell).run(tokens)


class _Experiment:
    def __init__(self, pool: _WatchedPool, name: str, tell: Callable[[str], None]) -> None:
        self._pool, self._model, self._tell = pool, pool.registry.models[name], tell

    async def run(self, tokens: int | None) -> Outcome:
        pool, name = self._pool, self._model.name
        before, long_prompt, messages = _read([]), None, []
        async with self._lease() as lease:
            tree, files = pool.processes_of(lease), pool.registry.located[name]
            device = (pool.view.model(name) or {}).get("device")
            if self._model.builtin and files.kind in ("chat", "vlm"):
                await self._ask(lease, [_user("Hello")])  # Metal wires the weights only once they are used
                tokens = tokens or PROMPT_TOKENS.get(device or "", PROMPT_TOKENS["cpu"])
                context = self._model.entry.options.get("context_length") or files.context_length
                tokens = min(tokens, context - _TURN_TOKENS) if context else tokens
                messages = [_user(await self._notes(lease, tokens))]
                long_prompt = await self._measure(lease, tree, messages)
            loaded = _read(tree)
        await pool.unload(name, force=False)
        deadline = time.monotonic() + SETTLE_SECONDS
        while not (eviction := Eviction(before, loaded, _read(tree))).is_settled and time.monotonic() < deadline:
            await asyncio.sleep(SAMPLE_SECONDS)
        options = self._model.entry.options
        is_kept = self._model.entry.prompt_store and all(options.get(each) != 0 for each in _CACHE_OPTIONS)
        return Outcome(device, eviction, long_prompt, await self._resume(messages) if messages and is_kept else None)

    def _lease(self) -> Lease:
        return Lease(self._pool, self._model, None, "the doctor's check")

    async def _notes(self, lease: Lease, tokens: int) -> str:
        def notes(count: int) -> str:
            return " ".join(f"Shelf {100 + at % 900} holds {200 + at * 7 % 800} old books." for at in range(count))

        sample = 100
        sample_tokens = (await self._post(lease, "/tokenize", content=notes(sample)))["count"]
        return notes(max(1, tokens * sample // sample_tokens))

    async def _measure(self, lease: Lease, tree: list[psutil.Process], messages: Messages) -> LongPrompt:
        self._tell(f"{self._model.name} answered a request, and is reading a long prompt")
        idle_bytes = peak_bytes = self._pool.most_wanted_bytes = _held_bytes(tree)
        asking = asyncio.ensure_future(self._ask(lease, messages))
        try:
            while not asking.done():
                peak_bytes = max(peak_bytes, _held_bytes(tree))
                await asyncio.sleep(SAMPLE_SECONDS)
        finally:
            asking.cancel()
        return LongPrompt(asking.result().prompt_tokens, idle_bytes, self._pool.most_wanted_bytes, peak_bytes)

    async def _resume(self, messages: Messages) -> Conversation:
        messages = [*messages, {"role": "assistant", "content": "Noted."}, _user("What does shelf 101 hold?")]
        async with self._lease() as lease:
            resumed = await self._ask(lease, messages)
        await self._pool.unload(self._model.name, force=True)
        await self._pool.forget_prompts(self._model.name)
        async with self._lease() as lease:
            self._tell(f"{self._model.name} is reading the conversation afresh, for comparison")
            afresh = await self._ask(lease, messages)
        await self._pool.unload(self._model.name, force=True)
        return Conversation(resumed, afresh)

    async def _ask(self, lease: Lease, messages: Messages) -> Answer:
        began = time.monotonic()
        answer = await self._post(lease, _CHAT, messages=messages, max_tokens=_ANSWER_TOKENS, temperature=0)
        usage, message = answer["usage"], answer["choices"][0]["message"]
        text = (message.get("reasoning") or "") + (message.get("content") or "")
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        return Answer(usage["prompt_tokens"], cached_tokens, round(time.monotonic() - began, 3), text)

    async def _post(self, lease: Lease, path: str, **fields: object) -> Any:
        endpoint, body = lease.endpoint, {"model": self._model.name, **fields}
        try:
            async with endpoint.session.post(endpoint.url(path), json=body, timeout=_NO_TIMEOUT) as answer:
                lease.progress()
                if answer.status == 200:
                    return await answer.json()
                problem = f"answered {answer.status}: {(await answer.text(errors='replace'))[:400]}"
        except aiohttp.ClientError as error:
            problem = f"gave no answer ({error!r})"
        raise ApiError(502, "worker_failed", f"it loaded, but {problem}")


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _missing(before: int, loaded: int, evicted: int) -> int:
    """What stayed of the rise, if that is most of it and more than noise."""
    stayed = min(loaded, evicted) - before
    return stayed if stayed > max(NOISE_BYTES, (loaded - before) // 2) else 0


def _read(tree: list[psutil.Process]) -> Reading:
    alive, system = list(filter(_is_alive, tree)), memory.meter().system()
    return Reading(len(alive), _held_bytes(alive), system.used_bytes, system.wired_bytes)


def _held_bytes(tree: list[psutil.Process]) -> int:
    return sum(memory.meter().process_bytes(process.pid) for process in tree)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
