"""The router's log. A thread writes it, so that an unread stream loses lines instead of stopping the server."""

import contextlib
import dataclasses
import json
import logging
import os
import queue
import select
import threading
from datetime import datetime

LINES_BUFFERED = 5000


class _TextFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        source = f"[{record.__dict__['model']}] " if "model" in record.__dict__ else ""
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return f"{time} {record.levelname:<7} {source}{super().format(record)}"


class _JsonFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        happening = record.__dict__.get("happening")
        fields = dataclasses.asdict(happening) if happening else {"model": record.__dict__.get("model")}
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


class BackgroundHandler(logging.Handler):
    def __init__(self, descriptor: int = 2) -> None:
        super().__init__()
        self._descriptor = descriptor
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
        while (line := self._lines.get()) is not None:
            # Not through sys.stderr, whose lock a blocked write would hold against the interpreter's exit.
            data = (line + "\n").encode(errors="replace")
            with contextlib.suppress(OSError):
                while data:
                    select.select([], [self._descriptor], [])
                    data = data[os.write(self._descriptor, data) :]


def configure(level: str, as_json: bool) -> None:
    handler = BackgroundHandler()
    handler.setFormatter(_JsonFormat() if as_json else _TextFormat())
    handler.addFilter(_NoWireBytes())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)  # or they would land among JSON lines as plain text
    logging.getLogger("router").setLevel(level.upper())
