"""The router's log. A thread writes it, so that an unread stream loses lines instead of stopping the server."""

import contextlib
import dataclasses
import json
import logging
import logging.handlers
import math
import os
import queue
import re
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

LINES_BUFFERED = 5000
# Waking the thread costs more than a line does, so at this rate it gathers lines between its writes.
BUSY_LINES_A_SECOND = 200
BUSY_PAUSE_SECONDS = 0.02
FILE_BYTES = 10 * 10**6
OLDER_FILES = 2
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _TextFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        source = f"[{record.__dict__['model']}] " if "model" in record.__dict__ else ""
        when = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        # Only a record's first line starts at the margin, so no text in one can pass for another.
        text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], super().format(record)).replace("\n", "\n    ")
        return f"{when} {record.levelname:<7} {source}{text}"


class _JsonFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        told = record.__dict__.get("fields")
        fields = dataclasses.asdict(told) if told else {"model": record.__dict__.get("model")}
        fields |= {
            "time": datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": super().format(record),
        }
        return json.dumps({key: value for key, value in fields.items() if value is not None})


class _NoWireBytes(logging.Filter):
    """aiohttp quotes the offending line of a malformed request, which may be the one with the key."""

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return type(error).__module__ != "aiohttp.http_exceptions"


def _to_stderr(lines: list[str]) -> None:
    # Not through sys.stderr, whose lock a blocked write would hold against the interpreter's exit.
    data = ("\n".join(lines) + "\n").encode(errors="replace")
    with contextlib.suppress(OSError):
        while data:
            select.select([], [2], [])
            data = data[os.write(2, data) :]


def to_file(path: Path) -> Callable[[list[str]], None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = logging.handlers.RotatingFileHandler(path, "a", FILE_BYTES, OLDER_FILES, "utf-8", errors="replace")

    def write(lines: list[str]) -> None:
        for line in lines:
            file.emit(logging.makeLogRecord({"msg": line}))

    return write


class BackgroundHandler(logging.Handler):
    def __init__(self, write_lines: Callable[[list[str]], None]) -> None:
        super().__init__()
        self._write_lines = write_lines
        self._lines: queue.Queue[str | None] = queue.Queue(LINES_BUFFERED)
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception:
            self.handleError(record)  # a faulty log call must not fail the code that made it
            return
        if self._dropped:
            message = f"{self._dropped} log lines were dropped, as nothing read them"
            text = self.format(logging.makeLogRecord({"msg": message, "levelname": "WARNING"})) + "\n" + text
        try:
            self._lines.put_nowait(text)
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(timeout=1)
        super().close()

    def _write(self) -> None:
        written_at = deque([-math.inf], maxlen=BUSY_LINES_A_SECOND)
        while True:
            taken = [self._lines.get() for _ in range(max(1, self._lines.qsize()))]
            if lines := [line for line in taken if line is not None]:
                self._write_lines(lines)
            if None in taken:
                return
            written_at.extend([time.monotonic()] * len(lines))
            if written_at[-1] - written_at[0] < 1:
                time.sleep(BUSY_PAUSE_SECONDS)


def configure(level: str, as_json: bool, file: Path | None = None) -> None:
    """Raises OSError if the file can't be written."""
    handler = BackgroundHandler(to_file(file) if file else _to_stderr)
    handler.setFormatter(_JsonFormat() if as_json else _TextFormat())
    handler.addFilter(_NoWireBytes())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # every call makes a record
    logging.captureWarnings(True)  # or they would land among JSON lines as plain text
    logging.getLogger("router").setLevel(level.upper())
