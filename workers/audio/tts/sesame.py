"""CSM and Marvis, whose voices are recordings that mlx-audio fetches from another repo, for CSM a gated one."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from workers.audio import upstream
from workers.audio.runner import Runner
from workers.audio.tts.speaker import Speaker
from workers.runtime.errors import WorkerError

FRAME_MS = 80


class Sesame(Speaker):
    def __init__(self, model: Any, runner: Runner) -> None:
        super().__init__(model, runner)
        upstream.patch(model, "default_speaker_prompt", lambda fetch: partial(self._prompt, fetch))

    def token_limit(self, arguments: Mapping[str, Any]) -> int:
        name = "max_audio_length_ms"
        return int(arguments.get(name, upstream.parameters(self.model.generate)[name].default) / FRAME_MS)

    def _prompt(self, fetch: Any, voice: str, repo_id: str) -> Any:
        recording = Path(self.runner.spec.path, "prompts", f"{voice}.wav")
        if voice in self.voices and (words := recording.with_suffix(".txt")).is_file():
            return [self.model.prepare_prompt(words.read_text(encoding="utf-8-sig"), 0, str(recording), self.rate)]
        try:
            return fetch(voice, repo_id=repo_id)
        except Exception as error:  # the hub's client raises many kinds
            raise WorkerError(
                f"The voice {voice[:100]!r} is not in the model's folder, and fetching it from {repo_id} failed with "
                f"{type(error).__name__}. Send `ref_audio` and `ref_text`. Or, if that repo is gated, accept its terms "
                "on the hub and set HF_TOKEN.",
                "unknown_voice",
            ) from None
