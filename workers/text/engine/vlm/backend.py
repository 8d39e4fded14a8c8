"""Models that mlx-vlm runs. It loads them and supplies their caches; its server and its batching aren't used.

The calls follow its own `PromptProcessingBatch` and `GenerationBatch`, and use some of its private helpers. A contract
test compares the answers with those of its `generate_step`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm import utils
from mlx_vlm.generate import ar, common, dispatch
from mlx_vlm.kv_quant import kv_bits_for_model
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.vision_cache import VisionFeatureCache, processed_image_key
from numpy.typing import NDArray

from workers.contract.protocol import LoadSpec
from workers.runtime.precision import read_wide
from workers.text.engine import layers as model_layers
from workers.text.engine.backend import Backend
from workers.text.engine.interface import EngineSettings, Media, Prompt
from workers.text.engine.jobs import Job
from workers.text.engine.layers import Layers
from workers.text.engine.vlm import mends
from workers.text.engine.vlm.drafting import Drafter, Drafting
from workers.text.engine.vlm.media import Preparer

# Models that give images their own positions keep those of the latest prompt in these attributes.
_POSITION_ATTRIBUTES = ("_position_ids", "_rope_deltas")
# What an encoder made, which every later step attends to and which the cache doesn't hold.
_ENCODED = ("cross_attention_states", "encoder_outputs")
# Rather than compute logits for more tokens than this, the prompt's last token gets a step of its own.
_MOST_SCORED_TOKENS = 64
# In a batch these attend to the padding, misplace their tokens or fail.
_UNBATCHED = ("bailing_moe_linear", "gpt_bigcode", "internlm2", "internlm3", "paligemma")
# These keep a request's adapter or prompt on the model, or read a text differently once an image follows it.
_SOLITARY = ("falcon_perception", "mllama", "phi4mm", "unlimited_ocr")


@dataclass
class Embedded:
    """A stretch of a job's tokens as the language model reads it, and then what its answer needs."""

    start: int
    end: int
    vectors: Any
    arguments: dict[str, Any]
    positions: dict[str, Any]
    is_divisible: bool
    image_spans: Sequence[tuple[int, int]]  # from `start`; a step must not end inside one
    drafting: Drafting | None
    encoded: dict[str, Any] = field(default_factory=dict)
    is_stepwise: bool = False  # what follows this stretch can only be read as it was made, a token at a time


class VlmBackend(Backend):
    def __init__(self, model: Any, processor: Any, spec: LoadSpec, settings: EngineSettings) -> None:
        super().__init__(settings)
        self._model, self.language = model, model.language_model
        family = mends.family_of(model)
        mends.mend(model)
        self.can_batch = family not in _UNBATCHED
        self.is_solitary |= family in _SOLITARY
        self._scores_all = True  # most families ignore `logits_to_keep`, as `trace` finds out
        self._drafter = None
        if settings.draft_model is not None:
            self._drafter = Drafter(model, settings.draft_model, settings.draft_kind, spec.trust_remote_code)
        self.models = [model, *([self._drafter.model] if self._drafter else [])]
        for each in self.models:
            if spec.float32:
                read_wide(each)
            mx.eval(each.parameters())
        self.tokenizer = getattr(processor, "tokenizer", processor)
        ends = utils.resolve_eos_token_ids(getattr(model.config, "eos_token_id", None), self.tokenizer)
        self.end_tokens = frozenset({*ends, *getattr(processor, "additional_eos_token_ids", ())})
        self._preparer = Preparer(model.config, processor)
        self._features = VisionFeatureCache(settings.vision_cache_size or 20)
        self.processor = processor if self._preparer.takes_media else None

    def prepare(
        self, text: str, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str], sizes: Mapping[str, Any]
    ) -> Prompt:
        return self._preparer.prepare(text, images, audio, videos, sizes)

    def preparing_bytes(self, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str]) -> int:
        return self._preparer.size_bytes(images, audio, videos)

    def codes_of(self, prompt: Prompt) -> NDArray[np.int64] | None:
        return self._preparer.codes_of(prompt)

    def drop_features(self) -> None:
        self._features.clear()
        self.features_bytes = 0

    def new_layers(self) -> Layers:
        return list(make_prompt_cache(self.language))

    def quantize(self, layers: Layers) -> None:
        bits = kv_bits_for_model(self._model, self.settings.kv_bits)
        common.maybe_quantize_kv_cache(layers, 0, self.kv_group_size, bits, self.settings.kv_quant_scheme or "uniform")

    def trace(self, layers: Layers) -> Any:
        tokens = mx.ones((1, 2), mx.int32)
        try:
            arguments = _given(self._model.get_input_embeddings(tokens, None))
            logits = self.language(tokens, cache=layers, logits_to_keep=1, **arguments).logits
            self._scores_all = logits.shape[1] > 1
            return logits
        except Exception:  # some models can't run without an image, so their shapes come from the configuration
            config = getattr(self._model.config, "text_config", None) or self._model.config
            keys = mx.zeros((1, 1, 2, getattr(config, "hidden_size", None) or 4096))
            layers[:] = self.new_layers()
            for part in model_layers.parts(layers):
                if hasattr(part, "update_and_fetch"):
                    part.update_and_fetch(keys, keys)
            return mx.zeros((1, 2, getattr(config, "vocab_size", None) or len(self.tokenizer)))

    def unembedded(self, job: Job) -> tuple[int, Media | None] | None:
        state: Embedded | None = job.state
        if state is not None and (job.position < state.end or state.end >= len(job.tokens) - 1 or state.is_stepwise):
            return None
        # One that was set aside reads its prompt as it did before, and only then its answer so far.
        if job.position >= job.prompt_tokens:
            return len(job.tokens) - job.position, None
        media_end = job.prompt_tokens if job.trail is None else job.trail.media_end
        if (media := job.order.prompt.media) and job.position < media_end:
            return job.prompt_tokens, media
        return job.prompt_tokens - job.position, None

    def embed(self, job: Job) -> None:
        """Media are encoded only if the cache doesn't hold them all already."""
        count, media = self.unembedded(job) or (0, None)
        start = 0 if media else job.position
        end = start + count
        tokens = mx.array([job.tokens[start:end]])
        self._place(dict.fromkeys(_POSITION_ATTRIBUTES))
        arguments = self._with_media(tokens, media, job.order.key) if media else self._text_only(tokens, job)
        if arguments is None:
            self._do_without_resuming(job)
            return
        vectors = mends.mended_vectors(self._model, tokens, arguments.pop("inputs_embeds"), media is not None)
        spans = mends.image_spans(self.language, tokens, arguments)
        if isinstance(getattr(self.language, "bidirectional_image_token_id", None), int):
            arguments["has_image_tokens"] = bool(spans)
        is_aligned = vectors.shape[1] == count
        prompt = {"input_ids": tokens, "inputs_embeds": vectors, "prompt_cache": job.layers}
        asked = mends.as_if_text(self.language, arguments)
        is_divisible = is_aligned and common._chunked_prefill_enabled(self._model, **prompt, prefill_kwargs=asked)
        if job.position and not is_divisible:
            # Its start attends to what follows, so what was cached for another prompt doesn't hold for this one.
            self._do_without_resuming(job)
            return
        if not is_aligned or any(name in arguments for name in _ENCODED):
            job.trail, job.is_alone = None, True  # its cache doesn't stand for its tokens alone
        drafting = self._drafter.begin(job) if self._drafter and end == len(job.tokens) else None
        if self._drafter and drafting:
            draft = {"draft_model": self._drafter.model, "draft_kind": self._drafter.kind}
            asked |= drafting.arguments(is_last=True)
            is_divisible &= common._chunked_prefill_enabled(self._model, **prompt, **draft, prefill_kwargs=asked)
        positions = self._positions()
        if media and positions["_position_ids"] is not None:
            # GLM-4V looks at its own copy only in the first step, and would number a later step's image as text.
            arguments.setdefault("position_ids", positions["_position_ids"])
        model_layers.evaluate([vectors, arguments, positions])
        self.features_bytes = model_layers.size_bytes(self._features)
        job.state = Embedded(start, end, vectors, arguments, positions, is_divisible, spans, drafting)

    def _do_without_resuming(self, job: Job) -> None:
        if job.state is None:
            job.release()
            job.layers, job.cached_tokens = self.new_layers(), 0
        else:
            job.state.is_stepwise = True

    def _with_media(self, tokens: Any, media: Media, key: str) -> dict[str, Any]:
        inputs = dict(media.inputs)
        pixels, mask = inputs.pop("pixel_values", None), inputs.pop("attention_mask", None)
        cached = {}
        if pixels is not None:
            # How soon an image is encoded would tell one key what another has sent.
            cached = {"vision_cache": self._features, "_image_key": f"{key} {processed_image_key(pixels, **inputs)}"}
        return inputs | _given(self._model.get_input_embeddings(tokens, pixels, mask=mask, **inputs, **cached))

    def _text_only(self, tokens: Any, job: Job) -> dict[str, Any] | None:
        """None if the model can't number tokens that follow a cache."""
        cache = {"prompt_cache": job.layers} if getattr(self._model, "uses_prompt_cache_for_embeddings", False) else {}
        arguments = _given(self._model.get_input_embeddings(tokens, None, **cache))
        if job.position:
            # The model has numbered these tokens from 0. Their real positions depend on the images before them.
            whole = dict(job.order.prompt.media.inputs if job.order.prompt.media else {})
            whole.pop("position_ids", None)
            if not dispatch._prime_cached_prefix_rope_state(self._model, mx.array([job.tokens]), None, whole):
                return None
            if "position_ids" in whole:
                arguments["position_ids"] = whole["position_ids"][..., job.position : job.position + tokens.size]
                arguments["rope_deltas"] = whole["rope_deltas"]
        return arguments

    def next_stop(self, job: Job, wanted: int) -> int:
        state: Embedded = job.state
        if state.is_stepwise:
            return max(job.position, min(job.position + 1, len(job.tokens) - 1))
        stop = min(wanted, state.end) if state.is_divisible else state.end
        if state.is_divisible and not job.is_scoring and self.scored_tokens(job, stop) > _MOST_SCORED_TOKENS:
            stop -= 1
        spans = ((state.start + first, state.start + last) for first, last in state.image_spans)
        return max(job.position, next((last for first, last in spans if first < stop < last), stop))

    def scored_tokens(self, job: Job, stop: int) -> int:
        is_last = job.state is not None and stop == job.state.end
        return stop - job.position if job.is_scoring or (self._scores_all and is_last) else 0

    def is_about_to_lose_state(self, job: Job) -> bool:
        is_drafted = job.state is not None and job.state.drafting is not None and job.position == job.state.end
        return is_drafted or super().is_about_to_lose_state(job)

    def read(self, jobs: Sequence[Job], stops: Sequence[int]) -> Any:
        (job,), (stop,) = jobs, stops
        state: Embedded = job.state
        tokens = mx.array([job.tokens[job.position : stop]])
        if state.is_stepwise:
            self.decode(tokens, job.layers, jobs)
            return None
        first, last, length = job.position - state.start, stop - state.start, state.end - state.start
        arguments, vectors = dict(state.arguments), state.vectors
        if last - first < length:
            vectors, arguments = vectors[:, first:last], _sliced(arguments, length, first, last)
        is_last = stop == state.end
        if not is_last:
            arguments["n_to_process"] = last - first
        if state.drafting:
            arguments |= state.drafting.arguments(is_last)
        self._place(state.positions)
        if arguments.get("has_image_tokens"):  # that takes a mask as large as the scores
            arguments["has_image_tokens"] = any(first <= start < last for start, _ in state.image_spans)
        if not job.is_scoring:
            arguments["logits_to_keep"] = 1
        output = self.language(tokens, cache=job.layers, inputs_embeds=vectors, **arguments)
        if state.drafting:
            state.drafting.collect(output, is_last)
        state.positions = self._positions()
        if not is_last:
            return output.logits[0] if job.is_scoring else None
        state.positions["_rope_deltas"] = arguments.get("rope_deltas", state.positions["_rope_deltas"])
        state.vectors, state.arguments = None, {}
        state.encoded = {name: value for name in _ENCODED if (value := getattr(output, name, None)) is not None}
        if state.encoded:
            job.trail, job.is_alone, state.is_stepwise = None, True, True
        return output.logits[0] if job.is_scoring or stop == len(job.tokens) else None

    def decode(self, inputs: Any, layers: Layers, jobs: Sequence[Job]) -> Any:
        arguments = dict(jobs[0].state.encoded)
        deltas = [job.state.positions["_rope_deltas"] for job in jobs]
        if hasattr(self.language, "_rope_deltas") or any(delta is not None for delta in deltas):
            rows = [mx.zeros((1, 1), mx.int32) if delta is None else delta.reshape(-1, 1)[:1] for delta in deltas]
            arguments["rope_deltas"] = mx.concatenate(rows)
        self._place(jobs[0].state.positions)
        return self.language(inputs, cache=layers, **arguments).logits

    def drafted_tokens(self, job: Job) -> int:
        return self._drafter.tokens_for(job) if self._drafter else 0

    def speculate(self, job: Job) -> bool:
        state: Embedded = job.state
        if state.drafting is None:
            return False
        self._place(state.positions)
        state.drafting.add_token(job)
        return True

    def _positions(self) -> dict[str, Any]:
        return {name: getattr(self.language, name, None) for name in _POSITION_ATTRIBUTES}

    def _place(self, positions: Mapping[str, Any]) -> None:
        for name, value in positions.items():
            if hasattr(self.language, name):
                setattr(self.language, name, value)


def _sliced(arguments: dict[str, Any], length: int, first: int, last: int) -> dict[str, Any]:
    """The arguments for a part of the prompt. Some have a value for each of its `length` tokens."""
    names = {
        name
        for name, value in arguments.items()
        if isinstance(value, mx.array) and ar._is_sequence_aligned_prompt_kwarg(name, value, length)
    }
    if "deepstack_visual_embeds" in arguments.keys() - names:
        # Qwen3-VL finds a step's features by the whole mask. With a part of it, it would take the first image's again.
        names.discard("visual_pos_masks")
    return arguments | {
        name: ar._slice_sequence_aligned_prompt_kwarg(name, arguments[name], first, last) for name in names
    }


def _given(embedding: Any) -> dict[str, Any]:
    return {name: value for name, value in embedding.to_dict().items() if value is not None}
