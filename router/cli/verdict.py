"""What `doctor` makes of its readings.

The system's figures move with every other program too. Memory in use moves so much that it only earns a remark.
Wired memory is steadier, and is what a Mac can lose for good, so a shortfall there fails the trial.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from router.units import format_size

NOISE_BYTES = 100 * 10**6


@dataclass(frozen=True)
class Reading:
    processes: int
    worker_bytes: int
    used_bytes: int
    wired_bytes: int | None = None


@dataclass(frozen=True)
class Outcome:
    before: Reading
    during: Reading
    after: Reading

    @property
    def missing_used_bytes(self) -> int:
        return _missing(self.before.used_bytes, self.during.used_bytes, self.after.used_bytes)

    @property
    def missing_wired_bytes(self) -> int:
        return _missing(self.before.wired_bytes or 0, self.during.wired_bytes or 0, self.after.wired_bytes or 0)


def _missing(before: int, during: int, after: int) -> int:
    """What stayed of the rise, if that is most of it and more than noise."""
    stayed = min(during, after) - before
    return stayed if stayed > max(NOISE_BYTES, (during - before) // 2) else 0


def is_settled(outcome: Outcome) -> bool:
    return not (outcome.after.processes or outcome.missing_wired_bytes or outcome.missing_used_bytes)


def figures(outcome: Outcome) -> Iterator[list[str]]:
    readings = (outcome.before, outcome.during, outcome.after)
    yield ["", "BEFORE", "LOADED", "EVICTED"]
    yield ["worker processes", *(str(each.processes) for each in readings)]
    yield ["worker memory", *(_megabytes(each.worker_bytes) for each in readings)]
    yield ["system memory in use", *(_megabytes(each.used_bytes) for each in readings)]
    if outcome.before.wired_bytes is not None:
        yield ["system wired memory", *(_megabytes(each.wired_bytes or 0) for each in readings)]


def _megabytes(size_bytes: int) -> str:
    """In gigabytes, a small model would hardly show."""
    return f"{size_bytes / 10**6:,.0f} MB"


def judge(outcome: Outcome) -> tuple[bool, str]:
    if not outcome.during.worker_bytes:
        return False, "the worker's memory can't be read here, so the budget would not hold."
    if outcome.after.processes:
        return False, f"the worker outlived its eviction, and holds {format_size(outcome.after.worker_bytes)}."
    if missing := outcome.missing_wired_bytes:
        advice = "Try again with other GPU programs idle. If it repeats, set `wire_memory: false` in the registry."
        return False, f"the worker has gone, but {format_size(missing)} of wired memory has not come back. {advice}"
    words = f"the worker has gone, and with it the {format_size(outcome.during.worker_bytes)} that it held."
    if outcome.before.wired_bytes is not None:
        has_risen = (outcome.during.wired_bytes or 0) - outcome.before.wired_bytes > NOISE_BYTES
        words += " Wired memory came back." if has_risen else " Wired memory hardly rose: try a larger --model."
    if missing := outcome.missing_used_bytes:
        words += f" The system uses {format_size(missing)} more than before, which may be other programs' doing."
    return True, words
