"""The text-to-speech worker."""

from collections.abc import Iterator
from functools import partial

from workers.audio import upstream
from workers.audio.runner import Runner
from workers.audio.tts import phonemes, speech
from workers.audio.tts.kokoro import Kokoro
from workers.audio.tts.sesame import Sesame
from workers.audio.tts.speaker import Speaker
from workers.contract.protocol import LoadSpec
from workers.runtime.host import Host

_SPEAKERS: dict[str, type[Speaker]] = {"kokoro": Kokoro, "sesame": Sesame}


def warm(architecture: str | None) -> Iterator[None]:
    yield from upstream.warm("tts", architecture)
    if architecture == "kokoro":
        yield from upstream.import_each(phonemes.imports())


def serve(spec: LoadSpec, host: Host) -> None:
    runner = Runner(spec, host)
    model = upstream.load(spec)
    speaker = _SPEAKERS.get(upstream.family(model), Speaker)(model, runner)
    runner.serve({"POST /v1/audio/speech": partial(speech.handle, speaker)})
