"""mlx-vlm's draft models. They read the main model's hidden states, and have their own loop that checks guesses."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx_vlm.speculative import drafters, utils

from workers.text.engine.jobs import Job
from workers.text.engine.sampling import Pick


class Drafter:
    def __init__(self, target: Any, folder: str, kind: str | None, trust_remote_code: bool) -> None:
        self.target = target
        self.model, self.kind = drafters.load_drafter(folder, kind=kind, trust_remote_code=trust_remote_code)
        drafters.validate_drafter_compatibility(target, self.model, self.kind)
        # The draft model keeps an answer's state on itself, so it helps one at a time.
        self._helped: weakref.WeakSet[Drafting] = weakref.WeakSet()

    def tokens_for(self, job: Job) -> int:
        """It chooses several tokens at once, so it can't follow a guide or a penalty."""
        needs_greedy = getattr(self.model, "requires_greedy_sampling", False)
        if not job.order.is_plain or (needs_greedy and not job.chooser.is_greedy):
            return 0
        return int(getattr(self.model.config, "block_size", 16))

    def begin(self, job: Job) -> "Drafting | None":
        if self._helped or not self.tokens_for(job):
            return None
        self._helped.add(drafting := Drafting(self))
        return drafting


class Drafting:
    """The help for one answer. It lasts as long as something refers to it."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._prefill = utils.SpeculativePrefill(drafter.kind, drafter.model)
        self._output: Any = None
        self._rounds: Iterator[tuple[int, Any]] | None = None

    def arguments(self, is_last: bool) -> dict[str, Any]:
        """What a step through the prompt must ask the main model for."""
        last = utils.speculative_prefill_kwargs(self._drafter.kind, self._drafter.model)
        return dict(last if is_last else self._prefill.kwargs)

    def collect(self, output: Any, is_last: bool) -> None:
        if is_last:
            self._output = self._prefill.finish(output)
        else:
            self._prefill.append(output)

    def add_token(self, job: Job) -> None:
        if self._rounds is None:
            job.trail = None  # from here on its cache runs ahead of its tokens
            self._rounds = self._start(job)
            next(self._rounds)  # the token that the prompt gave, which the job has already
        if (found := next(self._rounds, None)) is None:
            job.end("length")
            return
        job.position += 1
        job.take(Pick(mx.array(found[0])))

    def _start(self, job: Job) -> Iterator[tuple[int, Any]]:
        chooser, drafter = job.chooser, self._drafter

        def sample(logits: Any) -> Any:
            if chooser.is_greedy:
                return mx.argmax(logits, axis=-1)
            rows = logits.reshape(-1, logits.shape[-1])
            return mx.stack([chooser.pick(row, ()).token for row in rows]).reshape(logits.shape[:-1])

        output, self._output = self._output, None
        read = job.tokens[job.position - output.hidden_states[-1].shape[1] : job.position]
        rounds: Iterator[tuple[int, Any]] = utils.run_speculative_rounds(
            drafter.target,
            drafter.model,
            job.layers,
            mx.array([read]),
            mx.array(job.tokens[-1:]),
            None,
            output,
            draft_kind=drafter.kind,
            max_tokens=int(min(job.most_tokens - job.position, sys.maxsize)),
            sampler=sample,
            sampler_is_greedy=chooser.is_greedy,
        )
        return rounds
