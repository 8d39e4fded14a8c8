"""What stands in a prompt for each image, clip, video and file: the thing itself, its text, or a note.

A client sends its whole history with each turn, so an attachment that is refused once would be refused for good. Only
one in the user's newest message is refused. Any other that the model can't read is replaced by a note to the model.
Nothing is decoded until the worker's charge covers it.
"""

import codecs
import hashlib
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from workers import media
from workers.contract.access import Forbidden
from workers.contract.protocol import LoadSpec
from workers.runtime.allowance import Abandoned, Allowance, NeverFits
from workers.runtime.errors import WorkerError, unsupported
from workers.text import libraries
from workers.text.chat import pdf
from workers.text.chat.conversation import Attachment, as_parts
from workers.text.chat.vocabulary import Cancelled
from workers.text.engine.interface import Engine

MAX_ATTACHMENTS = 256
# For the files of one request. As much is kept of the latest PDFs' texts, since each comes again with every turn.
MAX_FILE_CHARACTERS = pdf.MAX_CHARACTERS

MEDIA = ("audio", "video", "image")  # in the order in which past ones are given up
_BARE_BASE64 = re.compile(r"[A-Za-z0-9+/=\s_-]{256,}")
_MEDIA_URL = re.compile(r"data:(image|audio|video)/(?!svg)", re.IGNORECASE)
_CHARSET = re.compile(r"data:[^,]{0,200}?;charset=([\w-]+)", re.IGNORECASE)
_REMOTE = re.compile(r"https?://", re.IGNORECASE)


class Attachments:
    def __init__(self, spec: LoadSpec, engine: Engine, memory: Allowance) -> None:
        self._spec, self._engine, self._memory = spec, engine, memory
        self._lock = threading.Lock()
        self._texts: OrderedDict[tuple[str, bytes], tuple[str, str]] = OrderedDict()  # a PDF's text, or why it has none

    def sort_out(self, attachments: Sequence[Attachment], key: str, cancelled: Cancelled) -> list[Attachment]:
        """Gives each file its text, and a note to what the model can't read. Returns the media that are left."""
        if sum(each.is_new for each in attachments) > MAX_ATTACHMENTS:
            raise WorkerError(f"Send at most {MAX_ATTACHMENTS} images, clips, videos and files in one message.")
        for each in attachments:
            if each.medium == "file" and isinstance(each.source, str) and (typed := _MEDIA_URL.match(each.source)):
                each.medium = typed[1].lower()
        for each in attachments[:-MAX_ATTACHMENTS]:
            _leave_out(each, "the conversation has too many")
        left, characters = [], 0
        for each in _newest_first(attachments[-MAX_ATTACHMENTS:], cancelled):
            if each.medium == "file":
                with _or_a_note(each):
                    text = self._text(each, key, cancelled) if characters <= MAX_FILE_CHARACTERS else ""
                    characters += len(text)
                    if characters > MAX_FILE_CHARACTERS:
                        raise _too_much_text()
                    name = f' name="{each.name}"' if each.name else ""
                    each.parts = as_parts(f"<file{name}>\n{text}\n</file>")
            elif each.medium in MEDIA and self._engine.processor is not None and each.role in ("user", "tool"):
                left.append(each)
            elif not each.is_new:
                _leave_out(each, "you can't read it here")
            elif each.medium not in MEDIA:
                raise unsupported(f"a {each.medium}", "Send text, an image, audio, video or a file.")
            else:
                as_vlm = "If the model takes them, set `kind: vlm` for it in the registry."
                raise unsupported(
                    "images, audio or video", "It reads only text." if self._spec.kind == "vlm" else as_vlm
                )
        return left[::-1]

    @contextmanager
    def decoded(self, attachments: list[Attachment], extra_bytes: int, cancelled: Cancelled) -> Iterator[None]:
        """Meanwhile each one's parts hold its pixels, sound or path. Those that got a note instead leave the list.

        One hold covers them all, and the processor's work on them. With several, two requests could block each other.
        """
        opened: dict[Attachment, Any] = {}
        with ExitStack() as stack:
            has_video = any(each.medium == "video" for each in attachments)
            folder = stack.enter_context(media.scratch(self._spec)) if has_video else ""
            for each in _newest_first(attachments, cancelled):
                with _or_a_note(each):
                    if each.medium == "image":
                        opened[each] = stack.enter_context(media.open_image(each.source, self._spec))
                    elif each.medium == "video":
                        opened[each] = media.video(each.source, self._spec, folder)
                    else:
                        opened[each] = media.audio(_as_url(each.source), self._spec)
            attachments[:] = reversed(opened)
            audio, videos, pictures = ([opened[each] for each in opened if each.medium == kind] for kind in MEDIA)
            size_bytes = media.decoding_bytes(pictures) + len(videos) * media.VIDEO_BYTES + extra_bytes
            size_bytes += self._engine.preparing_bytes(pictures, audio, videos)
            stack.enter_context(self._memory.hold(size_bytes, cancelled))
            for each, item in opened.items():
                with _or_a_note(each):
                    each.parts = self._parts(each.medium, item)
            attachments[:] = [each for each in attachments if each.parts[0]["type"] != "text"]
            try:
                yield
            finally:
                for part in (part for each in attachments for part in each.parts):
                    part[part["type"]] = "" if part["type"] == "video" else None  # the hold ends, so the pixels must go

    def _parts(self, medium: str, item: Any) -> list[dict[str, Any]]:
        if medium == "image":
            return [{"type": "image", "image": media.decode_image(item)}]
        try:
            frames = libraries.video_frames(self._engine.processor, item) if medium == "video" else []
        except ValueError:
            raise WorkerError("The video can't be decoded. Send mp4, mov, webm, mkv or avi.") from None
        return [{"type": "image", "image": frame} for frame in frames] or [{"type": medium, medium: item}]

    def _text(self, file: Attachment, key: str, cancelled: Cancelled) -> str:
        """A file is never a path, and only a PDF is fetched: the model would repeat any text the server can read."""
        source = file.source
        if not isinstance(source, str) or not source:
            raise unsupported("a file without `file_data`", "Send the file itself, as a data URL.")
        is_remote = _REMOTE.match(source)
        url = source if is_remote or source[:5].lower() == "data:" else f"data:;base64,{source}"
        with media.open_source(url, self._spec) as opened:
            is_pdf = opened.read(1024).lstrip(codecs.BOM_UTF8 + b" \t\r\n").startswith(b"%PDF-")
            opened.seek(0)
            if is_pdf:
                return self._pdf_text(opened, key, cancelled)
            data = opened.read(4 * MAX_FILE_CHARACTERS + 1)
        if len(data) > 4 * MAX_FILE_CHARACTERS:
            raise _too_much_text()
        declared = _CHARSET.match(url)
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = data.decode("utf-16" if is_wide else declared[1] if declared else "utf-8").removeprefix("\ufeff")
        except (LookupError, UnicodeError):
            text = None
        if text is None or "\0" in text or is_remote:
            raise unsupported("this kind of file", "Send a PDF, or text in UTF-8 as a data URL.")
        return text

    def _pdf_text(self, file: IO[bytes], key: str, cancelled: Cancelled) -> str:
        """Each key has its own texts, or a quick answer would tell that somebody else had sent the same file."""
        digest = hashlib.sha256()
        while block := file.read(2**18):
            digest.update(block)
        name = key, digest.digest()
        with self._lock:
            known = self._texts.get(name)
        text, reason = known or self._read_pdf(file, cancelled)
        with self._lock:
            self._texts[name] = text, reason
            self._texts.move_to_end(name)
            while (
                len(self._texts) > MAX_ATTACHMENTS or sum(len(t) for t, _ in self._texts.values()) > MAX_FILE_CHARACTERS
            ):
                self._texts.popitem(last=False)
        if reason:
            raise WorkerError(f"The PDF {reason}. Send its text, or its pages as images.", "unreadable_file")
        return text

    def _read_pdf(self, file: IO[bytes], cancelled: Cancelled) -> tuple[str, str]:
        with self._memory.hold(pdf.WORK_BYTES, cancelled):
            try:
                return pdf.text_of(file, lambda: _check(cancelled)), ""
            except pdf.Unreadable as reason:
                return "", str(reason)


def give_some_up(attachments: list[Attachment]) -> bool:
    """For media that the model can't take together: notes for the older half of one medium. False if none is past."""
    for medium in MEDIA:
        if past := [each for each in attachments if each.medium == medium and not each.is_new]:
            # A power of two stays the same over many turns, and so does the prompt's start.
            for each in past[: 2 ** max(0, len(past).bit_length() - 2)]:
                _leave_out(each, "you can't read it here")
                attachments.remove(each)
            return True
    return False


def _newest_first(attachments: Sequence[Attachment], cancelled: Cancelled) -> Iterator[Attachment]:
    """Past downloads share one time limit, or a history of dead addresses would take that long for each."""
    deadline = time.monotonic() + media.DOWNLOAD_SECONDS
    for each in reversed(attachments):
        _check(cancelled)
        if each.is_new or time.monotonic() < deadline or not _REMOTE.match(str(each.source)):
            yield each
        else:
            _leave_out(each, "it could not be read")


@contextmanager
def _or_a_note(attachment: Attachment) -> Iterator[None]:
    try:
        yield
    except (WorkerError, Forbidden, NeverFits):
        if attachment.is_new:
            raise
        _leave_out(attachment, "it could not be read")


def _leave_out(attachment: Attachment, reason: str) -> None:
    what = " ".join(filter(None, [attachment.medium, attachment.name and f'"{attachment.name}"']))
    attachment.parts = as_parts(f"[The {what} was left out: {reason}.]")


def _too_much_text() -> WorkerError:
    return WorkerError(f"Send files with {MAX_FILE_CHARACTERS:,} characters or fewer in all.", "media_too_large", 413)


def _check(cancelled: Cancelled) -> None:
    if cancelled():
        raise Abandoned


def _as_url(source: object) -> object:
    """OpenAI's `input_audio` holds base64 with nothing before it."""
    return f"data:;base64,{source}" if isinstance(source, str) and _BARE_BASE64.fullmatch(source) else source
