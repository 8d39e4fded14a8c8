"""The promises, for any order of events. `World` checks each command as it is given."""

import math
import os
import pickle
import sys

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from router.memory import Level
from router.scheduler import Scheduler, events
from router.scheduler.policies import POLICIES
from router.scheduler.states import PRIORITIES
from tests.support.world import GB, World, profile

NAMES = ["a", "b", "c", "d"]
names = st.sampled_from(NAMES)
priorities = st.sampled_from([None, *PRIORITIES])
picks = st.integers(0, 7)
limits = st.fixed_dictionaries(
    {
        "max_resident": st.sampled_from([1, 2, 3, math.inf]),
        "budget_bytes": st.sampled_from([4 * GB, 6 * GB, 10 * GB]),
        "pressure_threshold_bytes": st.sampled_from([math.inf, 95 * GB]),
        "policy": st.sampled_from(list(POLICIES)),
        "fair_wait_seconds": st.sampled_from([None, 0, 5]),
        "spares": st.sampled_from([0, 1, 2]),
        "prefetch": st.sampled_from(["off", "free", "swap", "swap"]),
    }
)


def profiles(name):
    return st.builds(
        profile,
        st.just(name),
        st.sampled_from([1, 2, 3, 4, 5, None]),
        revision=st.sampled_from("12"),
        fetched=st.sampled_from([True] * 5 + [False]),
        pinned=st.sampled_from([False] * 5 + [True]),
        preload=st.sampled_from([False] * 5 + [True]),
        uses_spare=st.booleans(),
        priority=st.sampled_from(["normal", *PRIORITIES]),
        limit_bytes=st.sampled_from([math.inf, math.inf, 5 * GB]),
        idle_ttl_seconds=st.sampled_from([math.inf, 5]),
        max_concurrency=st.sampled_from([math.inf, 1, 2]),
        max_queue=st.sampled_from([1024, 2]),
        # Mostly without timeouts, which would turn a wedge into an answer, or wake a scheduler that forgot its timer.
        load_timeout_seconds=st.sampled_from([math.inf, math.inf, 30]),
        queue_timeout_seconds=st.sampled_from([math.inf, math.inf, 20]),
        drain_timeout_seconds=st.sampled_from([math.inf, math.inf, 10]),
    )


def pick(items, index):
    items = list(items)
    return items[index % len(items)] if items else None


class WatchedScheduler(Scheduler):
    def plan(self):
        before = pickle.dumps(self)
        plan = super().plan()
        assert pickle.dumps(self) == before, "making a plan changed the scheduler"
        return plan


class AnyOrder(RuleBasedStateMachine):
    world = None

    @initialize(
        limits=limits, models=st.tuples(*map(profiles, NAMES)), watches_plans=st.sampled_from([False] * 9 + [True])
    )
    def begin(self, limits, models, watches_plans):
        self.world = World(*models, **limits)
        self.allowed_count = 0
        if watches_plans:
            self.world.scheduler.__class__ = WatchedScheduler

    def processes(self, **wanted):
        found = self.world.processes.values()
        return [each for each in found if all(bool(getattr(each, key)) == value for key, value in wanted.items())]

    def leases(self):
        return sorted(ticket for process in self.world.processes.values() for ticket in process.leases)

    @rule(
        models=st.lists(names, min_size=1, max_size=3),
        keep_alive=st.sampled_from([None, None, 0, 3, math.inf]),
        priority=priorities,
        key=st.sampled_from(["", "other"]),
    )
    def requests_arrive(self, models, keep_alive, priority, key):
        for model in models:
            stops, was_checking = len(self.world.stops), bool(self.world.checking)
            fields = {"keep_alive_seconds": keep_alive, "uncapped": keep_alive == 3, "priority": priority, "key": key}
            ticket = self.world.ask(model, **fields)
            if ticket in self.world.answers and not (self.world.granted(ticket) or was_checking):
                evicted = [name for name, _ in self.world.stops[stops:] if name]
                assert not evicted, "a request that was refused at once evicted a model"

    @rule(steps=st.sampled_from(["ab", "abc", "dcb"]), keep_alive=st.sampled_from([None, 0]), priority=priorities)
    def a_pipeline_runs(self, steps, keep_alive, priority):
        """Random arrivals hardly ever repeat a pattern often enough to cause a guess."""
        for step in steps * 2 + steps[0]:
            self.work()
            self.world.ask(step, keep_alive_seconds=keep_alive, priority=priority, key=steps)
            self.complete()

    @rule(
        index=picks,
        more=st.sampled_from([0, 1, 3, 20]),
        waiting=st.sampled_from([0, 1, 9, 9]),
        liked=st.sampled_from([0, 2]),
        has_begun=st.booleans(),
    )
    def a_worker_wants_to_grow(self, index, more, waiting, liked, has_begun):
        if (process := pick(self.processes(leases=True, stop=False), index)) and not process.has_begun:
            process.has_begun, least = has_begun, (process.charge - process.cached) / GB + more
            size = max(least + liked, process.charge / GB)
            self.world.want(process.model, size, min(waiting, len(process.leases)), least, process.cached / GB)

    @rule(leasts=st.dictionaries(names, st.sampled_from([3, 3.9, 5, 20]), min_size=2, max_size=3))
    def answers_grow_at_once(self, leasts):
        """Random steps hardly ever leave two workers in need of each other's room."""
        world = self.world
        for model in leasts:
            world.ask(model)
            self.complete()
        for model, least in leasts.items():
            if (process := world.process(model)) and process.leases and not process.stop:
                process.has_begun = True
                world.want(model, max(least, process.charge / GB), len(process.leases))

    @rule(index=picks, size=st.sampled_from([0.5, 1, 2, 9]), cached_share=st.sampled_from([0, 0.5]))
    def an_idle_worker_rests(self, index, size, cached_share):
        if process := pick(self.processes(ready=True, leases=False, stop=False), index):
            size = min(size, process.charge / GB)
            self.world.rest(process.model, size, size * cached_share)

    @rule()
    def workers_shed_and_make_way(self):
        self.world.let_workers_answer()

    @rule(model=names, broken=st.sampled_from([False, False, True]), holds_checks=st.booleans())
    def files_change_or_are_slow_to_read(self, model, broken, holds_checks):
        self.world.broken = {model: "its weights have gone"} if broken else {}
        self.world.holds_checks = holds_checks

    @rule(model=names)
    def an_operator_wishes(self, model):
        self.world.wish(model)

    @rule(index=picks)
    def a_request_ends(self, index):
        if ticket := pick(self.leases(), index):
            self.world.leave(ticket)

    @rule(index=picks)
    def a_waiter_hangs_up(self, index):
        if ticket := pick(self.world.waiting, index):
            self.world.leave(ticket)

    @rule(index=picks, size=st.sampled_from([None, None, None, 1, 4, 7]))
    def a_load_ends(self, index, size):
        if process := pick(self.processes(model=True, ready=False, stop=False), index):
            if size == 1:  # as a built-in worker does, which gives up the estimate for its load
                self.world.rest(process.model, min(size, process.charge / GB))
            if not process.stop:
                self.world.ready(process.model, size)

    @rule()
    def the_spares_finish_importing(self):
        for spare in self.processes(model=False):
            self.world.send(events.Warmed(spare.id))

    @rule(index=picks)
    def a_stopped_worker_exits(self, index):
        if process := pick(self.processes(stop=True), index):
            self.world.exit(process)

    @rule()
    def everything_pending_completes(self):
        self.complete()

    @rule(index=picks, hangs=st.booleans())
    def a_worker_fails(self, index, hangs):
        if process := pick(self.processes(stop=False), index):
            self.world.send(events.Hung(process.id, "it hung")) if hangs else self.world.die(process)

    @rule(index=picks, error=st.sampled_from([None, None, "the hub is down"]))
    def a_download_ends(self, index, error):
        if model := pick(sorted(self.world.fetching), index):
            self.world.fetched(model, error)

    @rule(
        index=picks,
        size=st.sampled_from([0.1, 1, 3, 6, 11]),
        others=st.sampled_from([10, 90, 96]),
        level=st.sampled_from(Level),
    )
    def memory_is_sampled(self, index, size, others, level):
        if process := pick(self.processes(stop=False), index):
            process.measured = int(size * GB)
        self.world.sample(others, level=level, swap=self.world.now * (index % 2))

    @rule(model=names, force=st.booleans())
    def an_operator_unloads(self, model, force):
        self.world.unload(model, force)

    @rule(changed=names.flatmap(profiles), remove=st.sampled_from([False, False, True]))
    def an_entry_changes(self, changed, remove):
        self.world.configure(removed=[changed.name]) if remove else self.world.configure(changed)

    @rule(limits=limits)
    def the_limits_change(self, limits):
        self.allowed_count = self.world.resident_count
        self.world.configure(**limits)

    @rule(seconds=st.sampled_from([0.5, 2, 11, 61]))
    def time_passes(self, seconds):
        self.world.wait(seconds)

    @precondition(lambda self: self.world.tickets > 15 and math.isinf(self.world.shutdown_at))
    @rule(timeout=st.sampled_from([0, 30]))
    def the_router_shuts_down(self, timeout):
        self.world.shut_down(timeout)

    @invariant()
    def the_cap_holds_unless_it_was_just_lowered(self):
        self.allowed_count = min(self.allowed_count, self.world.resident_count)
        assert self.world.resident_count <= max(self.world.limits.max_resident, self.allowed_count)

    @invariant()
    def every_living_process_is_charged(self):
        assert self.world.scheduler.table.charged_bytes >= self.world.charged

    @invariant()
    def no_place_is_free_while_work_that_may_take_it_waits(self):
        world = self.world
        for ticket, model in world.waiting.items():
            if world.state(model) == "ready":
                free = world.profiles[model].max_concurrency - len(world.process(model).leases)
                assert free <= (world.priorities[ticket] == "low")

    @invariant()
    def a_worker_makes_way_for_long_only_while_another_lacks_its_least(self):
        short = [each for each in self.processes(stop=False) if each.expected < each.least and each.leases]
        for process in self.processes(stop=False, has_begun=True):
            if process.allow and process.allow.make_way and self.world.now >= process.makes_way_since + 2:
                assert any(other is not process for other in short)

    def work(self):
        """Workers do what they can. One with a request that waits for memory does nothing until it gets more."""
        world = self.world
        world.let_workers_answer()
        for process in self.processes(ready=True, stop=False):
            is_short = process.expected < min(process.least, process.allow.most_bytes)
            if not (is_short and process.leases and process.waiting):
                for ticket in sorted(process.leases):
                    world.leave(ticket)
                if process.wants and not process.stop:
                    world.rest(process.model, min(1, process.charge / GB))

    def complete(self):
        for model in sorted(self.world.checking):
            if model in self.world.checking:
                self.world.checked(model)
        for process in self.processes(stop=True):
            self.world.exit(process)
        for model in sorted(self.world.fetching):
            self.world.fetched(model)
        for process in self.processes(model=True, ready=False):
            if not process.stop:
                self.world.ready(process.model)

    def teardown(self):
        if (world := self.world) is None or sys.exception():
            return  # a step has failed, and that is the error to show
        for _ in range(500):
            if not (world.waiting or self.leases()):
                break
            self.complete()
            self.work()
            world.wait(2)
        assert not world.waiting, "a request was never answered"
        assert not self.leases(), "a request waited for memory for good"
        assert len(world.answers) == world.tickets
        world.shut_down(0)
        for ticket in list(world.answers):
            world.leave(ticket)
        self.complete()
        assert not world.processes, "a worker outlived the shutdown"
        assert not world.scheduler.table.tickets


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(
    max_examples=int(os.environ.get("SCHEDULER_EXAMPLES", "100")),
    # Only a run that asks for a length tries new orders, and shrinks a failure, which takes minutes.
    derandomize="SCHEDULER_EXAMPLES" not in os.environ,
    phases=list(Phase) if "SCHEDULER_EXAMPLES" in os.environ else [Phase.generate],
    report_multiple_bugs=False,
    stateful_step_count=80,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
