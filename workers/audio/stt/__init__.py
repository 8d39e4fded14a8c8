"""The speech-to-text worker."""

from collections.abc import Iterator
from functools import partial

from workers.audio import upstream
from workers.audio.runner import Runner
from workers.audio.stt import captions, realtime, transcriptions, whisper
from workers.audio.stt.recognizer import GraniteSpeech, Recognizer
from workers.contract.protocol import LoadSpec
from workers.runtime.host import Host
from workers.runtime.server import Routes, listen

_RECOGNIZERS: dict[str, type[Recognizer]] = {"whisper": whisper.Whisper, "granite_speech": GraniteSpeech}


def warm(architecture: str | None) -> Iterator[None]:
    yield from upstream.warm("stt", architecture)
    if architecture == "whisper":
        yield from upstream.import_each(whisper.IMPORTS)


def serve(spec: LoadSpec, host: Host) -> None:
    runner = Runner(spec, host)

    def load() -> Recognizer:
        whisper.prepare_loading(spec)
        model = upstream.load(spec, lazy=True)
        return _RECOGNIZERS.get(upstream.family(model), Recognizer)(model, runner)

    recognizer = runner.tasks.load(load)
    routes: Routes = {
        "POST /v1/audio/transcriptions": partial(transcriptions.handle, recognizer, False),
        "POST /v1/audio/translations": partial(transcriptions.handle, recognizer, True),
        "GET /v1/audio/transcriptions/realtime": partial(captions.handle, recognizer),
        "GET /v1/realtime": partial(realtime.handle, recognizer),
    }
    listen(routes, spec, host)
