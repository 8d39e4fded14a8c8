"""One connection's requests to the speech models, made as any client's are."""

import asyncio
import contextlib
import json

from wyoming.info import Info

from router import tasks
from router.calls.call import Calls, Load
from router.calls.caller import Caller
from router.calls.fields import read_form
from router.calls.json_body import encode_json, read_json
from router.calls.records import Record, request_id
from router.calls.request import JSON, posted
from router.dialects.wyoming.audio import Format, from_wav
from router.errors import ApiError
from router.models.names import Target
from router.multipart import encode_upload
from router.wyoming.offer import Offer, describe
from workers.contract.languages import language_code

ROUTES = {"stt": "/v1/audio/transcriptions", "tts": "/v1/audio/speech"}
METRICS_ROUTE = "wyoming"
LARGEST_ANSWER_BYTES = 32 * 10**6  # for one sentence
LONGEST_HOLD_SECONDS = 30.0
_CALLER = Caller(is_admin=False, priority="high")


class Speech:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._pool = calls, calls.pool
        self._holding: asyncio.Task[None] | None = None
        self._next_id = request_id()  # a hold loads the model for that request

    async def info(self) -> Info:
        return await asyncio.to_thread(describe, self._offer("stt"), self._offer("tts"))

    async def prepare(self, kind: str) -> None:
        """Load a model before its request is whole, or keep it between one sentence and the next."""
        target = self._target(kind)
        if self._holding is None and not target.model.entry.url:
            self._holding = tasks.spawn(self._hold(target.name, ROUTES[kind]))
            await asyncio.sleep(0)  # lets it join the queue

    def record_refusal(self, status: int, code: str) -> str:
        """For what fails before any call has begun. Returns the id of its line in the log."""
        self._calls.records.add(Record(self._next_id, METRICS_ROUTE, status, code), "")
        return self._next_id

    def finish(self) -> None:
        """The hold ends at the loop's next round, so a request that is made now finds the worker not yet idle."""
        if self._holding:
            self._holding.cancel()
            self._holding = None

    async def _hold(self, name: str, route: str) -> None:
        """It ends as soon as its worker is asked to drain, so it keeps nobody waiting."""
        call, changed = self._calls.begin(METRICS_ROUTE, _CALLER, self._next_id), asyncio.Event()
        self._pool.on_change.add(changed.set)
        try:
            with contextlib.suppress(ApiError, TimeoutError):  # the request will meet the same error, and report it
                await call.find(name)
                async with call.open(Load("a voice assistant's request", route)) as lease:
                    lease.watched = False  # the silence is the speaker's, and no stall of the worker
                    async with asyncio.timeout(LONGEST_HOLD_SECONDS):
                        while lease.worker and not lease.worker.leaving:
                            changed.clear()
                            await changed.wait()
        finally:
            self._pool.on_change.discard(changed.set)

    async def hear(self, wav: bytes, language: str | None) -> str:
        name = self._target("stt").name
        fields = {"model": name, "response_format": "json"}
        if language:
            fields["language"] = language_code(language)
        answer = await self._post("stt", name, *encode_upload(fields, "speech.wav", wav))
        try:
            return str(json.loads(answer)["text"].strip())
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ApiError(502, "worker_failed", f"{name!r} answered with no `text`.") from error

    async def speak(self, text: str, voice: str | None) -> tuple[Format, bytes]:
        target = self._target("tts")
        is_name = voice in (target.name, *target.model.entry.aliases)
        name = voice if voice and is_name else target.name
        # Not `pcm`, whose rate differs from one server to the next. A WAV file tells its own.
        body = {"model": name, "input": text, "response_format": "wav"}
        body |= {"voice": voice} if voice and not is_name else {}
        answer = await self._post("tts", name, encode_json(body), JSON)
        try:
            return from_wav(answer)
        except ValueError as error:
            raise ApiError(502, "worker_failed", f"{name!r} gave no WAV file of integer samples: {error}.") from error

    async def _post(self, kind: str, name: str, content: bytes, content_type: str) -> bytes:
        own_id, self._next_id = self._next_id, request_id()
        with self._calls.begin(METRICS_ROUTE, _CALLER, own_id) as call:
            await call.find(name)
            body = call.new_body()
            await body.fill(content)
            fields = await (read_json(body) if content_type == JSON else read_form(body, content_type))
            self.finish()
            async with call.open(posted(ROUTES[kind], body, fields, content_type)) as answer:
                data = await answer.read(LARGEST_ANSWER_BYTES)
                if len(data) > LARGEST_ANSWER_BYTES:
                    raise ApiError(502, "worker_failed", f"{name!r} gave over {LARGEST_ANSWER_BYTES // 10**6} MB.")
                if answer.status != 200:
                    raise _refusal(name, answer.status, data)
                if kind == "tts":
                    await self.prepare(kind)  # another sentence may follow
        return data

    def _target(self, kind: str) -> Target:
        registry = self._pool.registry
        if not (name := registry.config.settings.default_models.get(kind)):
            raise ApiError(404, "model_not_found", f"The registry's default_models names no `{kind}` model.")
        return registry.names.resolve(name)

    def _offer(self, kind: str) -> Offer | None:
        try:
            target = self._target(kind)
        except ApiError:
            return None
        return Offer(target, self._pool.registry.located.get(target.model.name))


def _refusal(name: str, status: int, body: bytes) -> ApiError:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        return ApiError(status, str(error["code"]), str(error["message"]))
    return ApiError(status, "worker_failed", f"{name!r} answered {status}: {body[:300].decode(errors='replace')}")
