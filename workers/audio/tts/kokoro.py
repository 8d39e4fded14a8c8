"""Kokoro, driven a sentence at a time.

mlx-audio's own pipeline downloads any voice that it doesn't know, reads every voice as American English unless told
otherwise, cuts off long text in other languages, and speaks a whole paragraph before it yields.
"""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from workers.audio import upstream
from workers.audio.runner import Cost, Runner
from workers.audio.tts import passages, phonemes
from workers.audio.tts.speaker import Script, Speaker
from workers.contract.sentences import sentence_ends
from workers.media.sound import Samples
from workers.runtime.errors import WorkerError

DEFAULT_VOICE = "af_heart"
MAX_PHONEMES = 510
MAX_BLENDED_VOICES = 16
# Kokoro rushes very short texts, so a short sentence is spoken together with the next.
MIN_PASSAGE_CHARACTERS = 40
# A word or two, with the silence that Kokoro puts around them.
LEAST_PIECE_SECONDS = 2.0
# At the vocoder's peak, this many arrays the size of its last layer's output are alive. Measured on the CPU.
_LIVE_OUTPUTS = 46


class _TooLong(Exception):
    def __init__(self, share: float) -> None:
        self.share = share  # of the piece, which there is room for


class Kokoro(Speaker):
    def __init__(self, model: Any, runner: Runner) -> None:
        super().__init__(model, runner)
        self._folder = Path(runner.spec.path) / "voices"
        fallback = DEFAULT_VOICE if DEFAULT_VOICE in self.voices or not self.voices else self.voices[0]
        self._default_voice = str(self.options.get("voice", fallback))
        # A lexicon is large enough that it should be in memory when the router measures this worker.
        self._phonemizer(self._default_voice, None)
        vocoder = model.config.istftnet
        rates, hop = vocoder["upsample_rates"], vocoder["gen_istft_hop_size"]
        # The decoder doubles the frames, and each of the vocoder's layers halves the channels.
        self._frame_seconds = 2 * math.prod(rates) * hop / self.rate
        values_per_second = self.rate / hop * vocoder["upsample_initial_channel"] / 2 ** len(rates)
        self.cost = Cost(4 * 2**20, _LIVE_OUTPUTS * values_per_second * mx.float32.size)

    def blended(self, voice: str) -> list[str]:
        names = [name.strip() for name in voice.split(",")]
        if len(names) > MAX_BLENDED_VOICES:
            raise WorkerError(f"`voice` may blend at most {MAX_BLENDED_VOICES} voices.")
        return names

    def speak(self, script: Script) -> Iterator[tuple[Samples, int]]:
        names = self.blended(script.voice or self._default_voice)
        styles = mx.stack([self._style(name) for name in names]).mean(axis=0)
        phonemize = self._phonemizer(names[0], script.extras.get("lang_code"))
        for sentence in _sentences(script.text):
            rest, most = phonemize(sentence).strip(), self.passage_characters
            while rest:
                self.runner.next_piece(self.cost, LEAST_PIECE_SECONDS, LEAST_PIECE_SECONDS)
                # Never less than a word, which is spoken whole if the model can take it.
                sounds, after = passages.cut(rest, min(max(most, len(rest.split(maxsplit=1)[0])), MAX_PHONEMES))
                try:
                    audio = self._sound(sounds, styles, script.speed)
                except _TooLong as short:
                    most = int(len(sounds) * short.share)
                    continue
                rest = after
                yield audio, self.rate

    def _sound(self, sounds: str, styles: Any, speed: float) -> Samples:
        decode = partial(self._decode, self.model.decoder, len(sounds.split()) > 1)
        with upstream.patched(self.model, "decoder", decode):
            # A voice holds one style for each length of input.
            return upstream.to_samples(self.model(sounds, styles[min(len(sounds), len(styles)) - 1], speed))

    def _decode(self, decoder: Any, can_be_cut: bool, frames: Any, *others: Any) -> Any:
        """Nearly all the memory is taken here, and by now the model has decided how long the audio will be."""
        seconds = frames.shape[-1] * self._frame_seconds
        covered = self.runner.fit(self.cost, seconds, LEAST_PIECE_SECONDS if can_be_cut else seconds)
        if covered < seconds:
            raise _TooLong(covered / seconds)
        with self.runner.measuring(self.cost, seconds):
            audio = decoder(frames, *others)
            mx.eval(audio)
        return audio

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
            raise WorkerError(f"This model has no voice {name[:100]!r}. Its voices are: {listed}.", "unknown_voice")
        try:
            return mx.load(str(path))["voice"]
        except (KeyError, RuntimeError, ValueError):
            raise WorkerError(f"{path.name!r} is not a Kokoro voice file.", "unknown_voice") from None


def _sentences(text: str) -> Iterator[str]:
    start = 0
    for end in sentence_ends(text):
        if end - start >= MIN_PASSAGE_CHARACTERS or "\n" in text[start:end]:
            yield text[start:end].strip()
            start = end
    yield text[start:].strip()
