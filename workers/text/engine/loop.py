"""The inference thread's loop. A round admits what it can, reads a step of each prompt, and adds to each answer."""

import contextlib
import queue
import time
from collections.abc import Callable

from workers.runtime.errors import WorkerError
from workers.text.engine import caches
from workers.text.engine.admission import Admission
from workers.text.engine.answering import Answering
from workers.text.engine.floor import Floor
from workers.text.engine.job import Job
from workers.text.engine.prefill import Prefill

# Requests often come one after another, and what is freed between them would only have to be asked for again.
REST_AFTER_SECONDS = 0.1
POLL_SECONDS = 0.02


class Loop:
    def __init__(self, floor: Floor) -> None:
        self._floor = floor
        self._admission, self._prefill, self._answering = Admission(floor), Prefill(floor), Answering(floor)
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._moved_at = 0.0

    def post(self, action: Callable[[], object]) -> None:
        """Have `action` run between two steps. This is all that another thread may call."""
        self._inbox.put(action)

    def run(self) -> None:
        floor = self._floor
        while not floor.host.stopping.is_set():
            if floor.waiting or floor.running:
                if self._round():
                    self._moved_at, floor.room.stalled_requests = time.monotonic(), 0
                else:
                    self._unblock()
                floor.room.review()
                continue
            try:
                self._inbox.get(timeout=REST_AFTER_SECONDS)()
            except queue.Empty:
                floor.room.rest()
                self._inbox.get()()
            self._moved_at = time.monotonic()

    def save(self, deadline: float) -> None:
        self._clear_away()  # an answer that has just ended at a stop string still has its cache
        saved = self._floor.prompts.save(deadline)
        tokens, size_bytes = sum(len(each.key) for each in saved), sum(each.size_bytes for each in saved)
        self._floor.host.send("saved", entries=len(saved), tokens=tokens, bytes=size_bytes)

    def forget(self) -> None:
        for job in self._floor.running:
            job.key = None  # or it would bring back what it went on from
        self._floor.backend.drop_features()
        self._floor.prompts.forget()

    def shed(self) -> None:
        """Work outside the engine, such as decoding an image, is short of memory."""
        if self._floor.prompts.give_up_one() or self._floor.backend.drop_features():
            self._floor.room.trim()

    def _round(self) -> bool:
        floor = self._floor
        moved = self._take_news()
        unread = sorted(floor.reading, key=lambda job: (job.rank, job.read_at))
        while unread and not floor.host.stopping.is_set():
            job, *unread = unread
            if job in floor.reading and self._prefill.is_due(job):
                read = self._prefill.step(job, [other for other in unread if other in floor.reading])
                if not read:
                    break
                unread = [other for other in unread if other not in read]
                moved = True
                self._take_news()
        if not floor.reading:
            floor.room.withdraw("read")
        return self._answering.step() or moved

    def _take_news(self) -> bool:
        with contextlib.suppress(queue.Empty):
            while True:
                self._inbox.get_nowait()()
        self._clear_away()
        return self._admission.admit()

    def _clear_away(self) -> None:
        floor = self._floor
        for job in (*floor.waiting, *floor.running):
            if job.is_cancelled:
                job.close()
            job.stop_sharing()
        for job in (*floor.waiting, *floor.reading, *floor.ready):
            if job.is_over:
                floor.retire(job)
        for batch in list(floor.batches):
            self._answering.sweep(batch)

    def _unblock(self) -> None:
        """Nothing could move, and the cached prompts have been given up if that could help."""
        floor, running = self._floor, self._floor.running
        if floor.room.is_refused and len(running) > 1:
            self._set_aside(max(running, key=lambda each: (each.rank, each in floor.reading, each.arrived_at)))
            floor.room.trim()
            return
        job = running[0] if running else self._admission.short
        if job is None:  # all that wait have yielded to work outside the engine
            floor.room.rest()
            floor.host.stopping.wait(POLL_SECONDS)
        elif floor.room.is_refused and self._is_hopeless(job):
            self._give_up(job)
        else:
            floor.room.stalled_requests = len(running) + len(floor.waiting)
            floor.host.memory.wait(POLL_SECONDS)

    def _set_aside(self, job: Job) -> None:
        """It loses its place and perhaps its cache, but none of its answer."""
        if batch := next((batch for batch in self._floor.batches if job in batch.jobs), None):
            self._answering.sweep(batch, set_aside=job)
        else:
            self._floor.retire(job)

    def _is_hopeless(self, job: Job) -> bool:
        floor = self._floor
        if job in floor.waiting:
            need_bytes = self._admission.least_bytes(job, len(job.tokens))
        else:
            need_bytes = (self._prefill if job in floor.reading else self._answering).short_bytes
        waited_seconds = time.monotonic() - self._moved_at
        if need_bytes > floor.room.free_bytes:
            # What other requests hold for a moment, such as their bodies, must not condemn this one.
            return job.generated_tokens > 0 or waited_seconds > 1
        # Another model has the room. The router frees it, or else asks this worker to make way.
        return job.is_admitted and floor.host.memory.make_way

    def _give_up(self, job: Job) -> None:
        floor = self._floor
        for batch in floor.batches:
            batch.settle()
        if job.generated_tokens:
            job.end("length")
        elif floor.host.memory.make_way:
            message = "The model ran short of memory while it read the prompt, and must make way for another. Retry."
            job.fail(WorkerError(message, "insufficient_memory", 503))
        else:
            job.fail(self._admission.too_large(job, floor.room.free_bytes + caches.size_bytes(job.layers)))
