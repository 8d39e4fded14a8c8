"""Background tasks that no request's cancellation can reach, and steps whose failure must not end the rest."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Iterator
from typing import Any

log = logging.getLogger(__name__)

_running: set[asyncio.Task[None]] = set()  # the loop itself holds tasks only weakly


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[None]) -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception():
        log.error("a background task failed", exc_info=task.exception())


@contextlib.contextmanager
def logging_errors(step: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # the machine's trouble rather than a bug, so a traceback would add nothing
        log.warning("%s failed: %s", step, error)
    except Exception:
        log.exception("%s failed", step)
