"""Kokoro, driven a sentence at a time.

mlx-audio's own pipeline downloads any voice that it doesn't know, reads every voice as American English unless told
otherwise, cuts off long text in other languages, and speaks a whole paragraph before it yields.
"""

import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx

from workers.audio import phonemes
from workers.audio.decoding import Samples
from workers.audio.speaker import Script, Speaker, to_samples
from workers.contract.protocol import LoadSpec
from workers.errors import ApiError

DEFAULT_VOICE = "af_heart"
MAX_PHONEMES = 510
MAX_BLENDED_VOICES = 16
# Kokoro rushes very short texts, so a short sentence is spoken together with the next.
MIN_PASSAGE_CHARACTERS = 40

_SENTENCE_END = re.compile(
    r"(?<![A-Z]\.)(?<![A-Z][a-z]\.)(?<!Mrs\.)(?<=[.!?…])\s+(?![a-z0-9])|(?<=[\u3002\uff01\uff1f])"
)


class Kokoro(Speaker):
    def __init__(self, model: Any, spec: LoadSpec) -> None:
        super().__init__(model, spec)
        phonemes.check_installed()
        self._folder = Path(spec.path) / "voices"
        fallback = DEFAULT_VOICE if DEFAULT_VOICE in self.voices or not self.voices else self.voices[0]
        self._default_voice = str(self.options.get("voice", fallback))
        # A lexicon is large enough that it should be in memory when the router measures this worker.
        self._phonemizer(self._default_voice, None)

    def speak(self, script: Script) -> Iterator[tuple[Samples, int]]:
        names = [name.strip() for name in (script.voice or self._default_voice).split(",")]
        if len(names) > MAX_BLENDED_VOICES:
            raise ApiError(f"`voice` may blend at most {MAX_BLENDED_VOICES} voices.")
        styles = mx.stack([self._style(name) for name in names]).mean(axis=0)
        phonemize = self._phonemizer(names[0], script.extras.get("lang_code"))
        for passage in _passages(script.text):
            for sounds in textwrap.wrap(phonemize(passage), MAX_PHONEMES):
                # A voice holds one style for each length of input.
                style = styles[min(len(sounds), len(styles)) - 1]
                yield to_samples(self.model(sounds, style, script.speed)), self.rate

    def _phonemizer(self, voice: str, language: str | None) -> Callable[[str], str]:
        # A voice's name starts with the letter of its language.
        named = re.match(rf"([{''.join(phonemes.LANGUAGES)}])[fm]_", Path(voice).name)
        return phonemes.phonemizer_for(language or self.options.get("lang_code") or (named[1] if named else "a"))

    def _style(self, name: str) -> Any:
        if name in self.voices:
            path = self._folder / f"{name}.safetensors"
        elif name.endswith(".safetensors"):
            path = Path(name)  # already checked against allow_paths
        else:
            listed = ", ".join(self.voices) or "none, as the model's voices folder is empty"
            raise ApiError(f"This model has no voice {name[:100]!r}. Its voices are: {listed}.", "unknown_voice")
        try:
            return mx.load(str(path))["voice"]
        except (KeyError, RuntimeError, ValueError):
            raise ApiError(f"{path.name!r} is not a Kokoro voice file.", "unknown_voice") from None


def _passages(text: str) -> Iterator[str]:
    for paragraph in text.splitlines():
        passage = ""
        for sentence in _SENTENCE_END.split(paragraph):
            passage = f"{passage} {sentence}".strip()
            if len(passage) >= MIN_PASSAGE_CHARACTERS:
                yield passage
                passage = ""
        if passage:
            yield passage
