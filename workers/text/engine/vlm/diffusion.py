"""mlx-vlm's diffusion language models, which refine a block of tokens at a time in a loop of their own.

That loop reads the prompt and keeps the cache, so it takes the place of a draft model's: a step is one block.
"""

import random
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from workers.runtime.errors import unsupported
from workers.text.engine.interface import Media, Order
from workers.text.engine.jobs import Job
from workers.text.engine.sampling import Pick
from workers.text.engine.vlm.backend import VlmBackend

_DEFAULT_BLOCK_TOKENS = 32
# Its loop must be given a length, even for an answer with no limit.
_MOST_TOKENS = 32_768


class DiffusionBackend(VlmBackend):
    is_solitary = True

    def check(self, order: Order) -> None:
        if not order.is_plain:
            fields = "a schema, an enforced call, `logit_bias`, a penalty or `logprobs`"
            raise unsupported(fields, "A diffusion model chooses many tokens at once. Leave them out.")

    def unembedded(self, job: Job) -> tuple[int, Media | None] | None:
        return (len(job.tokens), job.order.prompt.media) if job.state is None else None

    def embed(self, job: Job) -> None:
        length = int(min(job.most_tokens - len(job.tokens), _MOST_TOKENS))
        job.state = self._blocks(job, length)
        # The engine reserves the cache up to this position. A model without a canvas allocates all of it at once.
        job.position = len(job.tokens) + (0 if self._canvas_tokens else length)

    def next_stop(self, job: Job, wanted: int) -> int:
        return job.position

    def scored_tokens(self, job: Job, stop: int) -> int:
        return 0

    def is_about_to_lose_state(self, job: Job) -> bool:
        return False

    def drafted_tokens(self, job: Job) -> int:
        return self._canvas_tokens or int(job.order.denoising.get("block_length", _DEFAULT_BLOCK_TOKENS))

    def speculate(self, job: Job) -> bool:
        if (tokens := next(job.state, None)) is None:
            job.end("stop" if job.generated_tokens < _MOST_TOKENS else "length")
            return True
        for token in tokens[job.generated_tokens :]:
            job.take(Pick(mx.array(token)))
        job.position = max(job.position, len(job.tokens))
        return True

    @property
    def _canvas_tokens(self) -> int:
        return getattr(self._model.config, "canvas_length", None) or 0

    def _blocks(self, job: Job, length: int) -> Iterator[list[int]]:
        """The whole answer so far, after each block."""
        sampler, media = job.order.sampler, job.order.prompt.media
        inputs = media.inputs if media else {}
        denoising = dict(job.order.denoising)
        if "max_denoising_steps" in denoising:
            denoising["steps"] = denoising.pop("max_denoising_steps")
        mx.random.seed(random.getrandbits(64) if sampler.seed is None else sampler.seed % 2**64)
        answer: list[int] = []

        def note(tokens: list[int]) -> bool:
            answer[:] = tokens
            return True

        blocks = self.language.generate_blocks(
            mx.array([job.tokens]),
            gen_length=length,
            temperature=0.0 if job.chooser.is_greedy else sampler.temperature,
            top_p=sampler.top_p if sampler.top_p < 1 else None,
            top_k=sampler.top_k if sampler.top_k > 0 else None,
            eos_early_stop=True,
            processor=self.processor,
            tokenizer=self.tokenizer,
            prefill_step_size=self.settings.prefill_step_size,
            on_block=note,
            **denoising,
            **{name: inputs.get(name) for name in ("pixel_values", "attention_mask", "mm_token_type_ids")},
        )
        try:
            while True:
                next(blocks)
                yield answer
        except StopIteration as done:
            whole: Any = done.value  # with the token that ended it
        yield whole[0].tolist()
