"""The voices, files and URLs that a speech request names. A model is never given the client's own audio file."""

import asyncio
import os
from pathlib import Path

from workers import media
from workers.audio import recordings
from workers.audio.recordings import Recording
from workers.audio.tts.speaker import Speaker
from workers.runtime.server import WorkerRequest

MAX_REFERENCE_SECONDS = 600

# Saved voices, which a model reads itself. Any other file is audio.
_VOICE_SUFFIXES = (".safetensors", ".npz", ".json")
_AUDIO_SUFFIXES = (".wav", ".mp3", ".flac", ".ogg", ".m4a")


async def fetch(source: str, speaker: Speaker, request: WorkerRequest) -> Recording:
    runner = speaker.runner
    with await asyncio.to_thread(media.open_source, source, runner.spec) as file:
        target = runner.scratch_wav(request)
        return await recordings.decode(file, target, speaker.rate, MAX_REFERENCE_SECONDS, runner.host.progress)


async def voice(asked: str, speaker: Speaker, request: WorkerRequest) -> str | None:
    """What to give the model as its `voice`. None leaves the choice to it."""
    names = speaker.blended(asked)
    return ",".join(filter(None, [await _one_voice(name, speaker, request) for name in names])) or None


async def _one_voice(name: str, speaker: Speaker, request: WorkerRequest) -> str | None:
    if name in speaker.voices or not _is_source(name):
        return speaker.own_voice(name)
    if name.endswith(_VOICE_SUFFIXES) and "://" not in name:
        target = media.local_file(name, speaker.runner.spec)
        # Models go by the name, which a file in the hub's cache loses once its link is followed.
        link = Path(request.cleanup.enter_context(media.scratch(speaker.runner.spec)), Path(name).name)
        link.symlink_to(target)
        return str(link)
    return str((await fetch(name, speaker, request)).path)


def _is_source(name: str) -> bool:
    """Whether a model might take a voice's name for a file or a URL. Some try any string as a path."""
    return (
        any(mark in name for mark in "/\\")
        or name.startswith(("~", "data:"))
        or name.lower().endswith(_VOICE_SUFFIXES + _AUDIO_SUFFIXES)
        or os.path.isfile(name)
    )
