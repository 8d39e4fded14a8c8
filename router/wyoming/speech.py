"""One connection's requests to the speech models, made as any client's are."""

import asyncio
import contextlib
import json
from typing import Any

from wyoming.info import Info

from router.api.calls import JSON, ask
from router.api.service import Service
from router.calls.caller import Caller
from router.dialects.wyoming.audio import Format, from_wav
from router.errors import ApiError
from router.models.names import Target
from router.multipart import encode_upload
from router.wyoming.hold import Hold
from router.wyoming.offer import Offer, describe
from workers.contract.languages import language_code

ROUTES = {"stt": "/v1/audio/transcriptions", "tts": "/v1/audio/speech"}
METRICS_ROUTE = "wyoming"
LARGEST_ANSWER_BYTES = 32 * 10**6  # for one sentence
_CALLER = Caller(is_admin=False, priority="high")


class Speech:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._hold = Hold(service.pool)

    async def info(self) -> Info:
        return await asyncio.to_thread(describe, self._offer("stt"), self._offer("tts"))

    async def prepare(self, kind: str) -> None:
        await self._hold.take(self._target(kind).model, ROUTES[kind])

    def finish(self) -> None:
        self._hold.release()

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
        answer = await self._post("tts", name, body | ({"voice": voice} if voice and not is_name else {}), JSON)
        try:
            return from_wav(answer)
        except ValueError as error:
            raise ApiError(502, "worker_failed", f"{name!r} gave no WAV file of integer samples: {error}.") from error

    async def _post(self, kind: str, name: str, body: dict[str, Any] | bytes, content_type: str) -> bytes:
        self._hold.release()
        data = bytearray()
        path = ROUTES[kind]
        asking = ask(self._service, name, path, body, content_type=content_type, caller=_CALLER, route=METRICS_ROUTE)
        async with asking as answer:
            async for piece in answer:
                data += piece
                if len(data) > LARGEST_ANSWER_BYTES:
                    raise ApiError(502, "worker_failed", f"{name!r} gave over {LARGEST_ANSWER_BYTES // 10**6} MB.")
            if answer.status != 200:
                raise _refusal(name, answer.status, data)
            if kind == "tts":
                await self.prepare(kind)  # another sentence may follow
        return bytes(data)

    def _target(self, kind: str) -> Target:
        registry = self._service.pool.registry
        if not (name := registry.config.settings.default_models.get(kind)):
            raise ApiError(404, "model_not_found", f"The registry's default_models names no `{kind}` model.")
        return registry.names.resolve(name)

    def _offer(self, kind: str) -> Offer | None:
        try:
            target = self._target(kind)
        except ApiError:
            return None
        return Offer(target, self._service.pool.registry.located.get(target.model.name))


def _refusal(name: str, status: int, body: bytearray) -> ApiError:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        return ApiError(status, str(error["code"]), str(error["message"]))
    return ApiError(status, "worker_failed", f"{name!r} answered {status}: {body[:300].decode(errors='replace')}")
