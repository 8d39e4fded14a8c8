"""The living workers: starts, stops and measures them, and reports what became of each."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from router import memory, tasks
from router.clock import Clock
from router.journal import Happening, Journal, What
from router.memory.learned import Learned, Run
from router.memory.wired import Baseline, WiredWatch
from router.models.locate import Unusable
from router.models.plan import LoadPlan
from router.models.registry import Registry
from router.pool.builtin import BuiltinWorker
from router.pool.command import CommandWorker
from router.pool.worker import Worker
from router.processes.launcher import Launcher
from router.processes.output import Output
from router.scheduler import commands, events
from router.scheduler.states import Reason
from router.units import format_duration, format_size

log = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self,
        registry: Registry,
        launcher: Launcher,
        learned: Learned,
        journal: Journal,
        clock: Clock,
        dispatch: Callable[[events.Event], None],
    ) -> None:
        self._registry, self._launcher, self._learned = registry, launcher, learned
        self._journal, self._clock, self._dispatch = journal, clock, dispatch
        self.workers: dict[int, Worker] = {}
        self.outputs: dict[str, Output] = {}
        self.wired = WiredWatch()
        self.system = memory.meter().system()
        self._spare_output = Output("spare")

    def start_spare(self, command: commands.StartSpare) -> None:
        spare = self._new_builtin(command.worker)
        if self._launch(spare, lambda: spare.spawn(self._registry.config.base, {})):
            spare.warm(self._registry.warm_targets())

    def warm(self, command: commands.Warm) -> None:
        spare, files = self.workers[command.worker], self._registry.located[command.model]
        if isinstance(spare, BuiltinWorker) and files.kind:
            spare.warm([(files.kind, files.architecture)])

    def rewarm_spares(self) -> None:
        for worker in self.workers.values():
            if isinstance(worker, BuiltinWorker) and worker.plan is None:
                worker.warm(self._registry.warm_targets())

    def start(self, command: commands.Start) -> None:
        plan = self._registry.plan(command.model, command.expected_bytes)
        output = self.outputs.setdefault(command.model, Output(command.model))
        if not plan.model.builtin:
            self.workers[command.worker] = CommandWorker(command.worker, self._launcher, self._clock, output)
        worker = self.workers.get(command.worker) or self._new_builtin(command.worker)
        worker.plan, worker.output, worker.started_at = plan, output, self._clock.now()
        if self.system.wired_bytes is not None:
            worker.wired_baseline = Baseline(self.system.wired_bytes, self.measured_bytes())
        size = f"expecting {format_size(plan.expected_bytes)}" if plan.expected_bytes else "of unknown size"
        self._journal.record(Happening(What.LOADING, f"loading {command.model}, {size}", command.model))
        if worker.process or self._launch(worker, lambda: worker.launch(plan)):
            worker.tasks.append(tasks.spawn(self._load(worker, plan)))

    def stop(self, command: commands.Stop) -> None:
        worker = self.workers[command.worker]
        for task in worker.tasks:
            task.cancel()
        worker.ended.set()
        tasks.spawn(self._stop(worker, command))

    def measured_bytes(self) -> dict[int, int]:
        return {worker.id: worker.measured_bytes for worker in self.workers.values()}

    async def measure(self) -> events.Sampled:
        before = set(self.workers)
        sizes, system = await asyncio.to_thread(self._read_memory)
        self.system = system
        for worker in self.workers.values():
            if worker.id in before and not worker.ended.is_set():
                worker.measured_bytes = sizes.get(worker.owner, worker.measured_bytes)
                if worker.plan and worker.run and worker.measured_bytes > worker.run.peak_bytes:
                    worker.run.peak_bytes = worker.measured_bytes
                    self._learned.record(worker.plan.fingerprint, worker.plan.model.name, worker.run)
        # A reading taken while a worker exited may still count it, and would blame other programs for its memory.
        return events.Sampled(self.measured_bytes(), system if before <= self.workers.keys() else None)

    def _read_memory(self) -> tuple[dict[str, int], memory.SystemMemory]:
        meter = memory.meter()
        trees = self._launcher.trees.scan()
        sizes = {owner: sum(meter.process_bytes(each.pid) for each in tree) for owner, tree in trees.items()}
        return {owner: size for owner, size in sizes.items() if size}, meter.system()

    def _new_builtin(self, worker_id: int) -> BuiltinWorker:
        def warmed() -> None:
            self._dispatch(events.Warmed(worker_id))

        parts = (worker_id, self._launcher, self._clock, self._spare_output)
        worker = self.workers[worker_id] = BuiltinWorker(
            *parts, on_working_set=self._registry.set_working_set, on_warmed=warmed
        )
        return worker

    def _launch(self, worker: Worker, launch: Callable[[], None]) -> bool:
        try:
            launch()
        except (OSError, ValueError) as error:
            # Not at once: the scheduler's other commands from this pass are still to be carried out.
            asyncio.get_running_loop().call_soon(self._died, worker, f"it could not be run: {error}")
            return False
        worker.tasks.append(tasks.spawn(self._watch(worker)))
        return True

    async def _watch(self, worker: Worker) -> None:
        self._died(worker, await worker.wait_for_death())

    def _died(self, worker: Worker, cause: str) -> None:
        worker.death = cause
        self._dispatch(events.Died(worker.id, cause))

    async def _load(self, worker: Worker, plan: LoadPlan) -> None:
        assert worker.process
        name = plan.model.name
        worker.process.set_grace(worker.grace_seconds())
        try:
            await worker.load(plan)
        except OSError as error:
            self._died(worker, f"it could not be set up: {error}")
            return
        peak_bytes = worker.measured_bytes
        sample = await self.measure()
        worker.ready_at = self._clock.now()
        size, seconds = worker.measured_bytes, worker.ready_at - worker.started_at
        worker.process.set_grace(worker.grace_seconds())
        self._dispatch(events.Ready(worker.id, size))
        if worker.ended.is_set():
            worker.ready_at = None  # it turned out too large
            return
        message = f"loaded {name} in {format_duration(seconds)}: {format_size(size)}, pid {worker.process.pid}"
        self._journal.record(Happening(What.LOADED, message, name, size_bytes=size, seconds=seconds))
        if size:
            worker.run = Run(ready_bytes=size, peak_bytes=max(size, peak_bytes), load_seconds=seconds)
            self._learned.record(plan.fingerprint, name, worker.run)
            self._registry.publish(name)
        self._dispatch(sample)

    async def _stop(self, worker: Worker, stop: commands.Stop) -> None:
        began, cause = self._clock.now(), stop.cause
        killed = await worker.process.stop(worker.grace_seconds(), self._clock.now) if worker.process else False
        await worker.close()
        del self.workers[worker.id]
        if worker.plan:
            name = worker.plan.model.name
            if killed:
                message = f"{name} ignored SIGTERM, and was killed after {format_duration(self._clock.now() - began)}"
                self._journal.record(Happening(What.KILLED, message, name))
            self._journal.record(_epitaph(worker, name, stop, began, self._clock.now()))
            if worker.wired_baseline:
                self.wired.exited(name, worker.wired_baseline, worker.measured_bytes, self._clock.now())
            if worker.run:
                self._registry.publish(name)  # with the peak of this run
        elif worker.death:
            self._journal.record(Happening(What.NOTICE, f"the spare died: {worker.death}"))
        elif cause.reason is not Reason.SHUTDOWN:
            log.info("dropped the spare (%s): freed %s", cause.reason, format_size(worker.measured_bytes))
        self._dispatch(events.Exited(worker.id))
        worker.gone.set()
        if worker.plan and cause.reason is not Reason.SHUTDOWN:
            # Its files may have changed or gone. Looking now keeps that off the path of its next load.
            with contextlib.suppress(Unusable):
                await self._registry.relocate(worker.plan.model)


def _epitaph(worker: Worker, name: str, stop: commands.Stop, stop_began: float, now: float) -> Happening:
    cause, seconds = stop.cause, now - stop_began
    drain_seconds = stop_began - (worker.draining_since or stop_began)
    if worker.ready_at is None and cause.reason in (Reason.FAILURE, Reason.LIMIT):
        timed_out = cause.reason is Reason.FAILURE and not worker.death
        return Happening(What.LOAD_FAILED, cause.detail + (worker.start_hint() if timed_out else ""), name)
    if cause.reason is Reason.FAILURE:
        return Happening(What.CRASHED, f"{name} failed: {cause.detail}", name, size_bytes=worker.measured_bytes)
    facts = [f"freed {format_size(worker.measured_bytes)} in {format_duration(seconds)}"]
    if drain_seconds >= 0.001:
        facts.insert(0, f"drained in {format_duration(drain_seconds)}")
    elif worker.ready_at is not None:
        facts.insert(0, f"idle {format_duration(stop.idle_seconds)}")
    what = What.STOPPED if cause.reason is Reason.SHUTDOWN else What.EVICTED
    message = f"{what} {name} ({cause.reason}): {', '.join(facts)} {cause.detail}".strip()
    return Happening(what, message, name, cause.reason, worker.measured_bytes, seconds, drain_seconds)
