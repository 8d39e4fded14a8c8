"""`mlx-swap run`: one answer from a model of any kind, or a conversation in the terminal."""

import contextlib
import json
import os
import re
import select
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from router.cli import options
from router.cli.client import Client, ClientError, Unreachable, lines_of
from router.cli.control import choose, watching
from router.cli.private_router import reach
from router.cli.terminal import failing_on, say, say_exactly

LARGEST_TEXT_BYTES = 64 * 10**6  # the router's limit for JSON
LARGEST_RECORDING_BYTES = 10**9  # its default for uploads

QUOTES = '"""'
HELP = f"""\
Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /bye ends.
Paste several lines, or type them between {QUOTES}."""
PASTE_GAP_SECONDS = 0.05
_COMMAND = re.compile(r"/([a-z]+|\?)")


def run(
    model: Annotated[str, Argument(metavar="MODEL", help=options.ANY_NAME)],
    prompt: Annotated[
        list[str] | None, Argument(metavar="[PROMPT]", help="Text, or for speech to text a recording.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Where speech goes. Its ending sets the format.")
    ] = None,
    voice: Annotated[str | None, Option("--voice", metavar="NAME", help="For text to speech.")] = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.RegistryOrDefault = None,
) -> None:
    """Talk to a model, or get one answer for a prompt or a pipe.

    If no router is running, one is started for the while.
    """
    words = " ".join(prompt or ())
    with failing_on(ClientError, OSError), reach(url, api_key, config, model) as client:
        model, card = choose(client, model, "kind")
        kind = card.get("kind") or "chat"
        if (output or voice) and kind != "tts":
            raise ClientError(f"--output and --voice are for text to speech, and {model!r} is of kind {kind}.")
        if kind == "stt":
            _transcribe(client, model, words)
        elif kind == "tts":
            _speak(client, model, _text(words), output, voice)
        elif kind == "embedding":
            answer = _whole(client, model, "/v1/embeddings", {"model": model, "input": _text(words)})
            say(json.dumps(json.loads(answer)["data"][0]["embedding"]))
        elif kind not in ("chat", "vlm"):
            raise ClientError(f"{model!r} is of kind {kind}, which takes more than a prompt. Call it through the API.")
        elif words or not os.isatty(0):
            _answer(client, model, [], _text(words))
        else:
            _converse(client, model)


def _piped(limit_bytes: int) -> bytes:
    data = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise ClientError(f"Standard input is over {limit_bytes // 10**6:,} MB, the most that a request may hold.")
    return data


def _text(words: str) -> str:
    try:
        piped = _piped(LARGEST_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ClientError("Standard input is not UTF-8 text. Convert it, as with iconv.") from error
    if text := "\n\n".join(filter(None, (words.strip(), piped.strip()))):
        return text
    raise ClientError("Give some text after the model's name, or pipe it in.")


def _whole(client: Client, model: str, path: str, body: dict[str, Any] | bytes, *content_type: str) -> bytes:
    with watching(client, model):
        return b"".join(client.post(path, body, *content_type))


def _transcribe(client: Client, model: str, file: str) -> None:
    from router.multipart import encode_upload

    path = Path(file).expanduser()
    if file and path.stat().st_size > LARGEST_RECORDING_BYTES:
        raise ClientError(f"{file} is over {LARGEST_RECORDING_BYTES // 10**6:,} MB, the most that a request may hold.")
    if not (audio := path.read_bytes() if file else _piped(LARGEST_RECORDING_BYTES)):
        raise ClientError(f"{model!r} turns speech into text. Name a recording after it, or pipe one in.")
    form = encode_upload({"model": model, "response_format": "json"}, path.name or "recording", audio)
    say(json.loads(_whole(client, model, "/v1/audio/transcriptions", *form))["text"].strip())


def _speak(client: Client, model: str, text: str, output: Path | None, voice: str | None) -> None:
    if output is None and sys.stdout.isatty():
        raise ClientError(f"{model!r} turns text into speech. Say where that goes, as with --output speech.wav.")
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise ClientError(f"--output needs a file in a folder that exists, which {output} is not.")
    ending = (output and output.suffix[1:].lower()) or "wav"
    # A streamed file's header has no length.
    body = {"model": model, "input": text, "response_format": ending, "stream": False}
    audio = _whole(client, model, "/v1/audio/speech", body | ({"voice": voice} if voice else {}))
    if output:
        output.write_bytes(audio)  # only now, so that a failure leaves an earlier file as it was
        say(f"wrote {output}")
    else:
        sys.stdout.buffer.write(audio)


def _converse(client: Client, model: str) -> None:
    import readline  # noqa: F401  (gives `input` its line editing and history)

    say(HELP)
    messages: list[dict[str, str]] = []
    while True:
        try:
            text = _read_message()
            if text == "/bye":
                return
            if text == "/clear":
                messages.clear()
            elif _COMMAND.fullmatch(text):
                say(HELP)
            elif text:
                _answer(client, model, messages, text)
                say()
        except KeyboardInterrupt:
            say()
        except EOFError:
            say()
            return
        except Unreachable:
            raise
        except ClientError as error:
            advice = " /clear starts afresh." if error.code == "context_length_exceeded" else ""
            say(f"{error}{advice}", err=True)


def _read_message() -> str:
    text = input(">>> ").strip()
    if text.startswith(QUOTES):
        while not text[len(QUOTES) :].rstrip().endswith(QUOTES):
            text += "\n" + input("... ")
        return text.rstrip()[len(QUOTES) : -len(QUOTES)].strip()
    # Lines that come faster than anyone types are one paste. macOS's line editor has no other way to tell.
    while not _COMMAND.fullmatch(text) and select.select([sys.stdin], [], [], PASTE_GAP_SECONDS)[0]:
        text += "\n" + input("... ")
    return text.strip()


def _answer(client: Client, model: str, messages: list[dict[str, str]], question: str) -> None:
    """Print the answer as it comes. Once it has begun, it and the question are part of `messages`."""
    asked = [*messages, {"role": "user", "content": question}]
    reply = {"role": "assistant", "content": ""}
    is_thinking = cut_short = False
    with contextlib.closing(_choices(client, model, asked)) as choices, contextlib.ExitStack() as waiting:
        waiting.enter_context(watching(client, model))
        for choice in choices:
            delta = choice.get("delta") or {}
            cut_short |= choice.get("finish_reason") == "length"
            if (thought := delta.get("reasoning_content")) and sys.stderr.isatty():
                waiting.close()
                say(thought, err=True, newline=False, dim=True)
                is_thinking = True
            if text := delta.get("content"):
                waiting.close()
                if is_thinking:
                    say(err=True)
                    is_thinking = False
                say_exactly(text)
                reply["content"] += text
                messages[:] = [*asked, reply]
    if not reply["content"].endswith("\n"):
        say()
    if cut_short:
        say(
            "The answer was cut short: it reached the end of the context, a `max_tokens` or the memory budget.",
            err=True,
        )


def _choices(client: Client, model: str, messages: list[dict[str, str]]) -> Generator[dict[str, Any], None, None]:
    pieces = client.post("/v1/chat/completions", {"model": model, "messages": messages, "stream": True})
    for data in _event_data(pieces):
        if data == "[DONE]":
            return
        try:
            chunk = dict(json.loads(data))
        except (ValueError, TypeError) as cause:
            raise ClientError(f"{model!r} sent something that is no part of an answer: {data[:200]}") from cause
        if error := chunk.get("error"):
            error = error if isinstance(error, dict) else {"message": error}
            raise ClientError(str(error.get("message")), error.get("code"))
        yield from (chunk.get("choices") or [])[:1]
    raise ClientError(f"The answer of {model!r} broke off.")


def _event_data(pieces: Iterator[bytes]) -> Iterator[str]:
    return (line.removeprefix("data:").strip() for line in lines_of(pieces) if line.startswith("data:"))
