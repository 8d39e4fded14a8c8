"""The living workers: starts, stops and measures them, and reports what became of each.

Whatever fails on the way, a start ends in `Ready` or `Died`, and a stop in `Exited`.
"""

import asyncio
import contextlib
import logging

from router import memory, tasks
from router.journal import Happening, Journal, What
from router.memory.learned import Learned, Run
from router.memory.wired import Baseline, WiredWatch
from router.models.locate import Unusable
from router.models.registry import Registry
from router.models.sizing import LoadPlan
from router.models.sources import hub
from router.pool.builtin import BuiltinWorker, ImportTarget
from router.pool.command import CommandWorker
from router.pool.store import SaveTotals
from router.pool.worker import Context, Worker
from router.processes.output import Output
from router.scheduler import commands, events
from router.scheduler.states import Reason
from router.units import format_duration, format_size

log = logging.getLogger(__name__)

SAVE_SECONDS = 3.0  # what a worker is given for saving its prompts
SAVE_OVERRUN_SECONDS = 0.5  # after this much more, it is stopped in the middle of a write
# Far above what imports take on a cold disk. A spare that is still at them would hang the next load too.
LONGEST_WARMING_SECONDS = 180.0


class Fleet:
    def __init__(self, context: Context, registry: Registry, learned: Learned, journal: Journal) -> None:
        self._context, self._registry, self._learned, self._journal = context, registry, learned, journal
        self._clock, self._dispatch = context.clock, context.dispatch
        self.workers: dict[int, Worker] = {}
        self.outputs: dict[str, Output] = {}
        self.wired = WiredWatch()
        self.system = memory.meter().system()
        self._spare_output = Output("spare")

    def spares(self) -> list[BuiltinWorker]:
        return [each for each in self.workers.values() if isinstance(each, BuiltinWorker) and each.plan is None]

    def start_spare(self, command: commands.StartSpare) -> None:
        spare = self.workers[command.worker] = BuiltinWorker(command.worker, self._context, self._spare_output)
        spare.spawn(self._registry.config.base, {})
        spare.tasks.append(tasks.spawn(self._watch(spare)))
        only = self._imports_of(command.model) if command.model else []
        spare.is_lean = bool(only)
        spare.warm(only or self._registry.warm_targets())

    def warm(self, command: commands.Warm) -> None:
        spare = self.workers.get(command.worker)
        if isinstance(spare, BuiltinWorker) and (targets := self._imports_of(command.model)):
            spare.warm(targets)

    def rewarm_spares(self) -> None:
        for spare in self.spares():
            if not spare.is_lean:
                spare.warm(self._registry.warm_targets())

    def replace_hung_spares(self) -> None:
        for spare in self.spares():
            if spare.process and spare.warming_since is not None and not spare.ended.is_set():
                spare.process.resume()
                if self._clock.now() - spare.warming_since > LONGEST_WARMING_SECONDS:
                    self.died(spare.id, f"its imports took over {format_duration(LONGEST_WARMING_SECONDS)}")

    def allow(self, command: commands.Allow) -> None:
        if isinstance(worker := self.workers.get(command.worker), BuiltinWorker):
            worker.allow(command)

    def shed(self, command: commands.Shed) -> None:
        if isinstance(worker := self.workers.get(command.worker), BuiltinWorker):
            worker.shed(command.size_bytes)

    def start(self, command: commands.Start) -> None:
        name, plan = command.model, self._registry.plan(command.model, command.expected_bytes)
        output = self.outputs.setdefault(name, Output(name))
        make = BuiltinWorker if plan.model.builtin else CommandWorker
        worker = self.workers.setdefault(command.worker, make(command.worker, self._context, output))
        worker.plan, worker.output, worker.started_at = plan, output, self._clock.now()
        worker.holds.enter_context(hub.holding(hub.repos_of(plan.located.weights)))
        if self.system.wired_bytes is not None:
            worker.wired_baseline = Baseline(self.system.wired_bytes, self._measured_bytes())
        what = What.PREFETCHING if command.prefetch else What.LOADING
        size = f"expecting {format_size(plan.expected_bytes)}" if plan.expected_bytes else "of unknown size"
        self._journal.record(Happening(what, f"{what} {name}, {size}{self._describe_start(worker)}", name))
        worker.tasks.append(tasks.spawn(self._start(worker, plan)))

    def stop(self, command: commands.Stop) -> None:
        worker = self.workers.get(command.worker)
        if worker is None:  # its start failed before there was anything to stop
            self._dispatch(events.Exited(command.worker))
            return
        for task in worker.tasks:
            task.cancel()
        worker.ended.set()
        tasks.spawn(self._stop(worker, command))

    def died(self, worker_id: int, cause: str) -> None:
        if worker := self.workers.get(worker_id):
            worker.death = cause
        self._dispatch(events.Died(worker_id, cause))

    def _measured_bytes(self) -> dict[int, int]:
        return {worker.id: worker.measured_bytes for worker in self.workers.values()}

    async def sample(self) -> None:
        """Measure, tell the scheduler, and see whether the workers that have gone gave back what they had wired."""
        system = await self._measure()
        self._dispatch(events.Sampled(self._measured_bytes(), system))
        if system and system.wired_bytes is not None:
            for model in self.wired.observe(system.wired_bytes, self._measured_bytes(), self._clock.now()):
                missing = format_size(self.wired.shortfall_bytes[model])
                message = f"{missing} of wired memory has not come back since {model} exited; a restart may be needed"
                self._journal.record(Happening(What.NOTICE, message, model))

    async def _measure(self) -> memory.SystemMemory | None:
        """Update every worker's size. Returns the system's reading, if the scheduler can go by it."""
        before, began = set(self.workers), self._clock.now()
        sizes, system = await self._context.launcher.in_own_thread(self._read_memory)
        self.system = system
        for worker in self.workers.values():
            if worker.id in before and not worker.ended.is_set() and worker.shrank_at < began:
                worker.measured_bytes = sizes.get(worker.owner, worker.measured_bytes)
                self._learn_peak(worker)
        # A reading taken while a worker exited may still count it, and would blame other programs for its memory.
        return system if system.is_fresh and before <= self.workers.keys() else None

    def _imports_of(self, model: str) -> list[ImportTarget]:
        files = self._registry.located.get(model)
        return [(files.kind, files.architecture)] if files and files.kind else []

    def _describe_start(self, worker: Worker) -> str:
        """Imports take longer than most loads, so the log says whether they were done."""
        if not isinstance(worker, BuiltinWorker):
            return ""
        if worker.process is None:
            return ", with no spare"
        is_warm = worker.has_imported(self._imports_of(worker.name))
        return ", in a warm spare" if is_warm else ", in a spare with imports left to do"

    def _learn_peak(self, worker: Worker) -> None:
        if worker.plan is None:
            return
        if worker.ready_at is None:
            worker.load_peak_bytes = max(worker.load_peak_bytes, worker.measured_bytes)
        elif worker.run and not worker.asks_for_memory and worker.measured_bytes > worker.run.peak_bytes:
            worker.run.peak_bytes = worker.measured_bytes
            self._learned.record(worker.plan.fingerprint, worker.name, worker.run)

    def _read_memory(self) -> tuple[dict[str, int], memory.SystemMemory]:
        meter = memory.meter()
        trees = self._context.launcher.trees.scan()
        sizes = {owner: sum(meter.process_bytes(each.pid) for each in tree) for owner, tree in trees.items()}
        return {owner: size for owner, size in sizes.items() if size}, meter.system()

    async def _watch(self, worker: Worker) -> None:
        cause = "it could no longer be watched"
        with tasks.logging_errors(f"watching {worker.name}"):
            cause = await worker.wait_for_death()
        self.died(worker.id, cause)

    async def _start(self, worker: Worker, plan: LoadPlan) -> None:
        step, was_spare = "run", worker.process is not None
        try:
            await worker.launch(plan)
            if not was_spare:
                worker.tasks.append(tasks.spawn(self._watch(worker)))
            assert worker.process
            worker.process.set_grace(worker.grace_seconds())
            step = "set up"
            await worker.load(plan)
            await self._announce_ready(worker, plan)
        except Exception as error:
            if not isinstance(error, OSError | ValueError):
                log.exception("starting %s failed", worker.name)
            self.died(worker.id, f"it could not be {step}: {error}")

    async def _announce_ready(self, worker: Worker, plan: LoadPlan) -> None:
        assert worker.process
        name, system = worker.name, None
        with tasks.logging_errors(f"measuring {name}"):
            system = await self._measure()
        worker.ready_at = self._clock.now()
        size, seconds = worker.measured_bytes, worker.ready_at - worker.started_at
        worker.process.set_grace(worker.grace_seconds())
        self._dispatch(events.Ready(worker.id, size))
        if worker.ended.is_set():
            worker.ready_at = None  # it turned out too large
            return
        message = f"loaded {name} in {format_duration(seconds)}: {format_size(size)}, pid {worker.process.pid}"
        self._journal.record(Happening(What.LOADED, message, name, size_bytes=size, seconds=seconds))
        with tasks.logging_errors(f"noting the size of {name}"):
            if size:
                worker.run = Run(ready_bytes=size, peak_bytes=max(size, worker.load_peak_bytes), load_seconds=seconds)
                self._learned.record(plan.fingerprint, name, worker.run)
                self._registry.publish(name)
            self._dispatch(events.Sampled(self._measured_bytes(), system))

    async def _stop(self, worker: Worker, stop: commands.Stop) -> None:
        asked_at, saved = self._clock.now(), SaveTotals()
        try:
            if stop.save_prompts and (stop.cause.reason is not Reason.SHUTDOWN or self._context.store.outlasts_router):
                with tasks.logging_errors(f"saving the prompts of {worker.name}"):
                    saved = await self._save(worker)
            signalled_at = self._clock.now()
            with tasks.logging_errors(f"ending {worker.name}"):
                await self._end(worker)
            with tasks.logging_errors(f"cleaning up after {worker.name}"):
                await worker.close()
            with tasks.logging_errors(f"recording the end of {worker.name}"):
                self._record_end(worker, stop, saved, asked_at, signalled_at)
        finally:
            del self.workers[worker.id]
            self._dispatch(events.Exited(worker.id))
            worker.gone.set()
        if saved.entries:
            await self._context.store.tidy()
        if worker.plan and stop.cause.reason is not Reason.SHUTDOWN:
            # Its files may have changed or gone. Looking now keeps that off the path of its next load.
            with contextlib.suppress(Unusable):
                await self._registry.relocate(worker.plan.model)

    async def _save(self, worker: Worker) -> SaveTotals:
        if worker.process is None or worker.ready_at is None or worker.death:
            return SaveTotals()
        saving = asyncio.create_task(worker.save_prompts(SAVE_SECONDS))
        waits = [saving, asyncio.create_task(worker.wait_for_death())]
        done, pending = await asyncio.wait(
            waits, timeout=SAVE_SECONDS + SAVE_OVERRUN_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        for task in pending:
            task.cancel()
        if saving in done:
            return saving.result()
        log.warning("%s %s while saving its prompts", worker.name, "died" if done else "ran out of time")
        return SaveTotals()

    async def _end(self, worker: Worker) -> None:
        if worker.process is None:
            return
        began = self._clock.now()
        try:
            killed = await worker.process.stop(worker.grace_seconds(), self._clock.now)
        except Exception:
            await worker.process.kill()
            raise
        if killed and worker.plan:
            message = (
                f"{worker.name} ignored SIGTERM, and was killed after {format_duration(self._clock.now() - began)}"
            )
            self._journal.record(Happening(What.KILLED, message, worker.name))

    def _record_end(
        self, worker: Worker, stop: commands.Stop, saved: SaveTotals, asked_at: float, signalled_at: float
    ) -> None:
        if worker.plan:
            self._journal.record(_describe_end(worker, stop, saved, asked_at, signalled_at))
            if worker.wired_baseline:
                self.wired.exited(worker.name, worker.wired_baseline, worker.measured_bytes, self._clock.now())
            if worker.run:
                self._registry.publish(worker.name)  # with the peak of this run
        elif worker.death:
            self._journal.record(Happening(What.NOTICE, f"the spare died: {worker.death}"))
        elif stop.cause.reason is not Reason.SHUTDOWN:
            log.info("dropped the spare (%s): freed %s", stop.cause.reason, format_size(worker.measured_bytes))


def _describe_end(
    worker: Worker, stop: commands.Stop, saved: SaveTotals, asked_at: float, signalled_at: float
) -> Happening:
    """What the journal says of a worker that has gone. From `asked_at` to `signalled_at` it was saving prompts."""
    name, cause, size_bytes = worker.name, stop.cause, worker.measured_bytes
    if worker.ready_at is None and cause.reason in (Reason.FAILURE, Reason.LIMIT):
        timed_out = cause.reason is Reason.FAILURE and not worker.death
        return Happening(What.LOAD_FAILED, cause.detail + (worker.start_hint() if timed_out else ""), name)
    if cause.reason is Reason.FAILURE:
        return Happening(What.CRASHED, f"{name} failed: {cause.detail}", name, size_bytes=size_bytes)
    seconds = worker.clock.now() - signalled_at
    drain_seconds = asked_at - (worker.draining_since or asked_at)
    parts = []
    if drain_seconds >= 0.001:
        parts.append(f"drained in {format_duration(drain_seconds)}")
    elif worker.ready_at is not None:
        parts.append(f"idle {format_duration(stop.idle_seconds)}")
    if saved.entries:
        prompts = f"{saved.entries} prompt{'s' * (saved.entries != 1)}"
        amount = f"{saved.tokens:,} tokens, {format_size(saved.size_bytes)}"
        parts.append(f"saved {prompts} ({amount}) in {format_duration(signalled_at - asked_at)}")
    parts.append(f"freed {format_size(size_bytes)} in {format_duration(seconds)}")
    what = What.STOPPED if cause.reason is Reason.SHUTDOWN else What.EVICTED
    message = f"{what} {name} ({cause.reason}): {', '.join(parts)} {cause.detail}".strip()
    return Happening(what, message, name, cause.reason, size_bytes, seconds, drain_seconds)
