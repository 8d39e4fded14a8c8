"""Chatting with a model in the terminal."""

import contextlib
import json
import re
import select
import sys
from collections.abc import Generator, Iterator
from typing import Any

from router.cli.client import Client, ClientError, Unreachable, lines_of
from router.cli.terminal import say, say_exactly
from router.cli.waiting import watching

QUOTES = '"""'
HELP = f"""\
Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /bye ends.
Paste several lines, or type them between {QUOTES}."""
PASTE_GAP_SECONDS = 0.05
_COMMAND = re.compile(r"/([a-z]+|\?)")


def converse(client: Client, model: str) -> None:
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
                answer(client, model, messages, text)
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


def answer(client: Client, model: str, messages: list[dict[str, str]], question: str) -> None:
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
        say("The answer stopped at its limit of tokens or memory.", err=True)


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
            raise ClientError(str(error.get("message") if isinstance(error, dict) else error))
        yield from (chunk.get("choices") or [])[:1]
    raise ClientError(f"The answer of {model!r} broke off.")


def _event_data(pieces: Iterator[bytes]) -> Iterator[str]:
    return (line.removeprefix("data:").strip() for line in lines_of(pieces) if line.startswith("data:"))
