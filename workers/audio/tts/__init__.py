"""The text-to-speech worker."""

from collections.abc import Iterator
from functools import partial

from workers.audio import upstream
from workers.audio.runner import Runner
from workers.audio.tts import phonemes, speech
from workers.audio.tts.kokoro import Kokoro
from workers.audio.tts.speaker import Sesame, Speaker
from workers.contract.protocol import LoadSpec
from workers.runtime.host import Host
from workers.runtime.server import listen

_SPEAKERS: dict[str, type[Speaker]] = {"kokoro": Kokoro, "sesame": Sesame}


def warm(architecture: str | None) -> Iterator[None]:
    yield from upstream.warm("tts", architecture)
    if architecture == "kokoro":
        yield from upstream.import_each(phonemes.imports())


def serve(spec: LoadSpec, host: Host) -> None:
    runner = Runner(spec, host)

    def load() -> Speaker:
        model = upstream.load(spec)
        return _SPEAKERS.get(upstream.family(model), Speaker)(model, runner)

    listen({"POST /v1/audio/speech": partial(speech.handle, runner.tasks.load(load))}, spec, host)
