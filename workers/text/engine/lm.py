"""Models that mlx-lm runs. It loads them and supplies their caches; its server and its generation loops aren't used."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils
from mlx_lm.models.cache import KVCache, make_prompt_cache
from transformers import AutoTokenizer

from workers.contract.protocol import LoadSpec
from workers.runtime.precision import read_wide
from workers.text.engine import layers as model_layers
from workers.text.engine.backend import Backend
from workers.text.engine.interface import EngineSettings
from workers.text.engine.jobs import Job
from workers.text.engine.layers import Layers

# Other recurrent families, such as Mamba, Jamba and Nemotron-H, would take a prompt's padding into their state.
_SKIPPING_PADDING = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe", "granitemoehybrid", "falcon_h1")


def import_architecture(architecture: str) -> None:
    with suppress(ValueError):  # the load will say that it is unknown, unless the model brings its own code
        utils._get_classes({"model_type": architecture})


def load(spec: LoadSpec, settings: EngineSettings) -> Backend:
    return LmBackend(spec, settings)


class LmBackend(Backend):
    """With a draft model, a cache has that model's layers after the main one's."""

    def __init__(self, spec: LoadSpec, settings: EngineSettings) -> None:
        super().__init__(settings)
        self._model, config = _load_lazily(spec, spec.path, settings.adapter_path)
        self.language = self._model
        self._draft: Any = _load_lazily(spec, settings.draft_model)[0] if settings.draft_model else None
        self.models = models = [model for model in (self._model, self._draft) if model is not None]
        # The tokenizer takes as long as a small model's weights, which need no Python.
        with ThreadPoolExecutor(1) as thread:
            tokenizer = thread.submit(
                AutoTokenizer.from_pretrained, spec.path, trust_remote_code=spec.trust_remote_code
            )
            for model in models if spec.float32 else ():
                read_wide(model)
            mx.eval([model.parameters() for model in models])
        self.tokenizer = tokenizer.result()
        if (ends := config.get("eos_token_id")) is None:
            ends = (utils._tokenizer_defaults(Path(spec.path)) or {}).get("eos_token_ids")
        ends = [*(ends if isinstance(ends, list | tuple | set) else [ends]), self.tokenizer.eos_token_id]
        self.end_tokens = frozenset(token for token in ends if token is not None)
        self._depth = len(make_prompt_cache(self._model))
        self.reads_together = True
        self.skips_padding = model_layers.can_cut(self.new_layers()) or config["model_type"] in _SKIPPING_PADDING
        self.can_batch = config["model_type"] != "gpt_bigcode"  # it can't number the tokens of a batch
        if self._draft is not None:
            if not model_layers.can_cut(self.new_layers()):
                raise ValueError("draft_model can't be used where either model is recurrent. Leave the option out.")
            # Two models with one tokenizer may pad their vocabularies differently, and an id past the end would crash.
            self._shared_tokens = min(model(mx.zeros((1, 1), mx.int32)).shape[-1] for model in models)

    def new_layers(self) -> Layers:
        return [*make_prompt_cache(self._model), *(make_prompt_cache(self._draft) if self._draft else ())]

    def quantize(self, layers: Layers) -> None:
        for index, layer in enumerate(layers):
            if type(layer) is KVCache:
                layers[index] = layer.to_quantized(self.kv_group_size, int(self.settings.kv_bits or 8))

    def trace(self, layers: Layers) -> Any:
        return self._forward(mx.zeros((1, 2), mx.int32), layers)

    def next_stop(self, job: Job, wanted: int) -> int:
        # mlx-lm computes logits for all of a step's tokens or for none, so the last token is left to the batch.
        return max(job.position, min(wanted, len(job.tokens) - 1))

    def read(self, jobs: Sequence[Job], stops: Sequence[int]) -> Any:
        rows = [job.tokens[job.position : stop] for job, stop in zip(jobs, stops, strict=True)]
        if len(rows) == 1:
            logits = self._forward(mx.array(rows), jobs[0].layers)
            return logits[0] if jobs[0].is_scoring else None
        lengths = [len(row) for row in rows]
        padding = [max(lengths) - length for length in lengths]
        layers = [each[0].merge(each) for each in zip(*(job.layers for job in jobs), strict=True)]
        model_layers.grow_by(layers, max(lengths))
        for layer in layers if any(padding) else ():
            layer.prepare(lengths=lengths, right_padding=padding)
        self._forward(mx.array([row + [0] * count for row, count in zip(rows, padding, strict=True)]), layers)
        model_layers.evaluate(layers)
        while layers:
            layer = layers.pop()
            layer.finalize()
            for job, own in zip(jobs, model_layers.take_rows(layer, range(len(jobs))), strict=True):
                job.layers[len(layers)] = own
        return None

    def decode(self, inputs: Any, layers: Layers, jobs: Sequence[Job]) -> Any:
        return self._forward(inputs, layers)

    def drafted_tokens(self, job: Job) -> int:
        asked = job.order.num_draft_tokens
        return 0 if self._draft is None else self.settings.num_draft_tokens if asked is None else asked

    def speculate(self, job: Job) -> bool:
        """The main model chooses every token as it would alone. A right guess only spares it a step."""
        # No step passes the position at which the state is quantized.
        end = min(job.most_tokens - 1, self.quantized_from if job.position < self.quantized_from else math.inf)
        count = int(min(self.drafted_tokens(job), end - len(job.tokens)))
        if self._draft is None or count < 1 or not model_layers.can_cut(job.layers, count + 1):
            return False
        guesses = [mx.array([job.tokens[-1:]])]
        for _ in range(count + 1):  # the last only keeps the draft's cache level with the other
            guesses.append(mx.argmax(self._guess(guesses[-1], job.layers)[..., : self._shared_tokens], axis=-1))
        inputs = mx.concatenate([guess.astype(mx.int32) for guess in guesses[:-1]], axis=1)
        logits = self._model(inputs, cache=job.layers[: self._depth])[0]
        kept = 0
        for token, row in zip(inputs[0].tolist(), logits, strict=True):
            if job.is_over or token != job.tokens[-1]:
                break
            kept += 1
            job.take(job.pick(row))
        job.position += kept
        for layer in job.layers:
            layer.trim(count + 1 - kept)
        return True

    def _forward(self, inputs: Any, layers: Layers) -> Any:
        if self._draft is not None:
            self._guess(inputs, layers)
        return self._model(inputs, cache=layers[: self._depth])

    def _guess(self, inputs: Any, layers: Layers) -> Any:
        return self._draft(mx.minimum(inputs, self._shared_tokens - 1), cache=layers[self._depth :])


def _load_lazily(spec: LoadSpec, folder: str, adapter_path: str | None = None) -> tuple[Any, dict[str, Any]]:
    model, config = utils.load_model(Path(folder), lazy=True, trust_remote_code=spec.trust_remote_code)
    if adapter_path is not None:
        model = utils.load_adapters(model, adapter_path)
        model.eval()
    return model, config
