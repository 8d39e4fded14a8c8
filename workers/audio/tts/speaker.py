"""Any of mlx-audio's text-to-speech models behind one interface. `speak` runs on the inference thread.

Every model is given its text in passages. Left alone, many stop without a word when their budget of tokens is spent.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from workers.audio import upstream
from workers.audio.recordings import Recording
from workers.audio.runner import Cost, Runner
from workers.audio.tts import passages
from workers.audio.tts.passages import CHARACTERS_PER_SECOND
from workers.contract import voices
from workers.contract.sentences import has_words
from workers.media.sound import Samples
from workers.runtime.errors import WorkerError
from workers.runtime.fields import present

PASSAGE_CHARACTERS, LEAST_PASSAGE_CHARACTERS = 250, 45
# What a vocoder holds for each sample of a passage. One that upsamples works at nearly the audio's own rate, and takes
# the larger figure unless it streams. That was measured on the CPU, for Orpheus's and Kokoro's.
_VOCODER_BYTES_PER_SAMPLE, _UPSAMPLING_BYTES_PER_SAMPLE = 512, 5000
_SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty")
_TOKEN_LIMITS = ("max_tokens", "max_new_tokens", "max_new_frames")
_LIMIT_ADVICE = "Raise `max_tokens`, or lower the model's option max_passage_characters."


@dataclass(frozen=True)
class Traits:
    """What a family's signature doesn't say."""

    passage_characters: int = PASSAGE_CHARACTERS
    max_tokens: int | None = None  # in place of a default that a slowly spoken passage would reach
    tokens_per_second: int | None = None  # where its results count the tokens of the text, not those of the audio
    numbers_chunks: bool = False  # its stream gives each chunk a `segment_idx` of its own, though they share a budget
    needs_ref_text: bool = False  # without it, the model ignores `ref_audio`
    # Others have a `speed` parameter too, but ignore it, refuse it, know only a few values or shift the pitch.
    paces_itself: bool = False
    upsamples: bool = False  # with a codec that isn't among the model's own layers


# `llama` is Orpheus, `qwen3` is VyvoTTS and `sesame` is CSM.
_TRAITS = {
    **dict.fromkeys(["llama", "qwen3"], Traits(160, max_tokens=2400, needs_ref_text=True, upsamples=True)),
    **dict.fromkeys(["higgs_audio", "moss_tts", "voxtral_tts"], Traits(numbers_chunks=True)),
    **dict.fromkeys(["sesame", "tada", "voxcpm"], Traits(needs_ref_text=True)),
    **dict.fromkeys(["kokoro", "kitten_tts", "melotts"], Traits(paces_itself=True)),
    "chatterbox": Traits(tokens_per_second=25),
    "chatterbox_turbo": Traits(tokens_per_second=25, numbers_chunks=True),
    "outetts": Traits(160, max_tokens=4800),
    "bark": Traits(160),
}


@dataclass(frozen=True)
class Script:
    """What a client wants said, and how."""

    text: str
    voice: str | None = None
    speed: float = 1.0
    reference: Recording | None = None
    stream: bool = True
    extras: Mapping[str, Any] = field(default_factory=dict)  # for the models that take them, by their own names


class Speaker:
    def __init__(self, model: Any, runner: Runner) -> None:
        self.model = model
        self.runner = runner
        self.options = runner.model_options
        self.family = upstream.family(model)
        self.rate = int(getattr(model, "sample_rate", 24_000))
        self.voices = voices.list_voices(Path(runner.spec.path))
        self._traits = _TRAITS.get(self.family, Traits())
        self._parameters = upstream.parameters(model.generate)
        self._limit_names = [name for name in _TOKEN_LIMITS if name in self._parameters]
        self.paces_itself = self._traits.paces_itself
        self.passage_characters = runner.own_options.max_passage_characters or self._traits.passage_characters
        self._streamed_cost = self.cost = Cost.from_weights(model, self.rate * _VOCODER_BYTES_PER_SAMPLE)
        if self._traits.upsamples or any("ConvTranspose" in type(part).__name__ for part in model.modules()):
            self.cost = Cost.from_weights(model, self.rate * _UPSAMPLING_BYTES_PER_SAMPLE)

    def blended(self, voice: str) -> list[str]:
        """The voices that a request's `voice` names."""
        return [voice]

    def own_voice(self, name: str) -> str | None:
        """The model's voice for a name that may be OpenAI's. None leaves the choice to the model."""
        if name in self.voices or name.lower() not in voices.OPENAI_VOICES:
            return name
        return voices.nearest_voice(name.lower(), self.voices)

    def check(self, script: Script) -> None:
        """Refuse to clone a voice where the model would speak in another without saying so."""
        if script.reference is None:
            return
        if self.family == "outetts":
            message = "OuteTTS would load Whisper as a second model to clone a voice. Name a saved speaker in `voice`."
            raise WorkerError(message, "unsupported_by_model")
        # DramaBox reads it from its **kwargs.
        if "ref_audio" not in self._parameters and self.family != "dramabox":
            raise WorkerError("This model can't clone a voice. Leave out `ref_audio`.", "unsupported_by_model")
        if self._traits.needs_ref_text and not (script.extras.get("ref_text") or self.options.get("ref_text")):
            raise WorkerError(
                "To clone a voice, this model needs the words of `ref_audio` in `ref_text`.", "missing_ref_text"
            )

    def speak(self, script: Script) -> Iterator[tuple[Samples, int]]:
        """Pieces of audio, each with its sample rate."""
        runner, arguments = self.runner, self._arguments(script)
        stream = script.stream and "stream" in self._parameters
        cost = self._streamed_cost if stream else self.cost
        pace = CHARACTERS_PER_SECOND * (script.speed if self.paces_itself else 1)
        # The model hears its reference again for each passage.
        heard_seconds = script.reference.seconds if script.reference else 0

        def seconds(length: float) -> float:
            return heard_seconds + length / pace

        passage, rest = "", script.text.strip()
        while rest:
            most = passages.spoken_length(passages.cut(rest, self.passage_characters)[0])
            # Every passage gets the least, so that a short first one doesn't begin what can't be finished.
            least = min(LEAST_PASSAGE_CHARACTERS, passages.spoken_length(rest[:LEAST_PASSAGE_CHARACTERS]))
            covered = runner.next_piece(cost, seconds(max(most, least)), seconds(least))
            start, rest = passages.cut(rest, min(round((covered - heard_seconds) * pace), self.passage_characters))
            if not has_words(start) and has_words(script.text):
                continue  # the cut has left an emoji or a rule on its own
            passage = passages.with_speaker(start, passage)
            with runner.measuring(cost, seconds(passages.spoken_length(start))):
                yield from self._say(passage, arguments, stream)

    def _say(self, passage: str, arguments: Mapping[str, Any], stream: bool) -> Iterator[tuple[Samples, int]]:
        limit, per_second = self.token_limit(arguments), self._traits.tokens_per_second
        # A model that splits its text at lines has a budget for each.
        spent: defaultdict[int, float] = defaultdict(float)
        for result in upstream.generate(self.model, passage, arguments, stream):
            samples, rate = upstream.to_samples(result.audio), int(result.sample_rate)
            segment = 0 if stream and self._traits.numbers_chunks else result.segment_idx
            spent[segment] += len(samples) / rate * per_second if per_second else result.token_count
            # A codec's output falls a little short of its tokens.
            if limit and round(spent[segment]) + bool(per_second) >= limit:
                raise upstream.stopped_short(limit, f"the passage that starts {passage[:40]!r}", _LIMIT_ADVICE)
            yield samples, rate

    def token_limit(self, arguments: Mapping[str, Any]) -> int | None:
        """None where the model has no limit, or keeps it to itself."""
        names = self._limit_names
        limits = [*map(arguments.get, names), *(self._parameters[name].default for name in names)]
        return next((limit for limit in limits if isinstance(limit, int)), None)

    def _arguments(self, script: Script) -> dict[str, Any]:
        # Some models require a voice or a reference as an argument, yet work with None.
        _text, *others = self._parameters.values()
        required = {
            parameter.name: None
            for parameter in others
            if parameter.default is inspect.Parameter.empty and parameter.name in ("voice", "ref_audio", "ref_text")
        }
        configured = getattr(self.model, "generate_config", None)
        sampling = {name: configured.get(name) for name in _SAMPLING} if isinstance(configured, dict) else {}
        defaults = required | present(max_tokens=self._traits.max_tokens, **sampling)
        asked = present(
            voice=script.voice,
            speed=script.speed if self.paces_itself else None,
            ref_audio=self._reference(script.reference) if script.reference else None,
            **script.extras,
        )
        if "max_tokens" in asked and "max_tokens" not in self._parameters:
            asked |= dict.fromkeys(self._limit_names, asked["max_tokens"])
        # Unlike the speech-to-text models, many read these from **kwargs, and ignore the ones they don't know.
        return upstream.tolerated(self.model.generate, defaults | self.options | asked)

    def _reference(self, recording: Recording) -> Any:
        from mlx_audio.utils import load_audio

        if self.family == "confucius4":
            return str(recording.path)  # it takes any array to be at 16 kHz
        return load_audio(str(recording.path), sample_rate=recording.rate, volume_normalize=self.family == "spark")


class Sesame(Speaker):
    """CSM and Marvis, whose voices are recordings that mlx-audio fetches from another repo, for CSM a gated one."""

    FRAME_MS = 80

    def __init__(self, model: Any, runner: Runner) -> None:
        super().__init__(model, runner)
        upstream.patch(model, "default_speaker_prompt", lambda fetch: partial(self._prompt, fetch))

    def token_limit(self, arguments: Mapping[str, Any]) -> int:
        name = "max_audio_length_ms"
        return int(arguments.get(name, upstream.parameters(self.model.generate)[name].default) / self.FRAME_MS)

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
