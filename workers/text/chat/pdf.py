"""A PDF's text, read by PDFium in a process of its own.

A small PDF can unpack to gigabytes, take hours or crash its reader. A process can be ended when it takes too much or
its client leaves, and all of its memory comes back. It runs this file, which therefore imports nothing of the worker.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO

MAX_PAGES = 2000
MAX_CHARACTERS = 4_000_000
MAX_SECONDS = 30
# The reader is ended above this size. It needs about 30 MB for a page of text.
MAX_BYTES = 128 * 2**20
# What to hold for a reading: the reader can grow a little more between two looks at it.
WORK_BYTES = MAX_BYTES + 48 * 2**20

_LOOK_SECONDS = 0.005
_REFUSED = 3  # the reader's exit status, when what it wrote is a reason


class Unreadable(Exception):
    """It says why, in words that follow "The PDF"."""


def text_of(file: IO[bytes], check: Callable[[], None]) -> str:
    """`check` is called all along, and ends the reading by raising."""
    import psutil

    file.fileno()  # a spooled file moves to the disk at this
    file.seek(0)
    deadline = time.monotonic() + MAX_SECONDS
    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE) as reader:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output = reader.communicate(timeout=_LOOK_SECONDS)[0].decode()
                    break
                check()
                if time.monotonic() > deadline:
                    raise Unreadable(f"takes over {MAX_SECONDS} s to read")
                with suppress(psutil.Error):  # it has just ended
                    if psutil.Process(reader.pid).memory_info().rss > MAX_BYTES:
                        raise Unreadable(f"takes over {MAX_BYTES // 2**20} MiB to read")
        finally:
            reader.kill()
    if reader.returncode:
        raise Unreadable(output if reader.returncode == _REFUSED else "stopped its reader")
    return output


def _pages(file: IO[bytes]) -> list[str]:
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(file)
        if len(document) > MAX_PAGES:
            raise Unreadable(f"has over {MAX_PAGES:,} pages")
        pages, characters = [], 0
        for page in document:
            # PDFium puts U+FFFE or U+0002 where a hyphen broke a word at the end of a line.
            text = page.get_textpage().get_text_range().replace("\r\n", "\n").translate({0xFFFE: "-", 2: "-"})
            page.close()
            pages.append(text.strip())
            characters += len(text)
            if characters > MAX_CHARACTERS:
                raise Unreadable(f"has over {MAX_CHARACTERS:,} characters")
    except pypdfium2.PdfiumError as error:
        raise Unreadable("needs a password" if "password" in str(error).lower() else "is damaged") from None
    if not any(pages):
        raise Unreadable("has no text, as when its pages are scans")
    return pages


def _main() -> None:
    # Should the worker be killed meanwhile, nobody would end this process.
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS + 1, MAX_SECONDS + 1))
    try:
        pages = _pages(sys.stdin.buffer)
    except Unreadable as reason:
        sys.stdout.write(str(reason))
        sys.exit(_REFUSED)
    numbered = (f"[Page {number}]\n{text or '[It has no text.]'}" for number, text in enumerate(pages, 1))
    sys.stdout.buffer.write("\n\n".join(numbered).encode(errors="replace"))


if __name__ == "__main__":
    _main()
