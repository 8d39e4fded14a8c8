"""What a swap costs a long conversation, here and in Ollama and llama.cpp's router.

Each has room for one model. Every time is that of a chat request for one token.
"""

import itertools
import shutil
import sys
from dataclasses import dataclass
from statistics import median

from tests.bench import peers
from tests.bench.common import Comparison, Row, timed
from tests.support.models import SMOLLM
from tests.support.router import CHAT

TOKENS_PER_NOTE = 14
_numbers = itertools.count()


@dataclass(frozen=True)
class Times:
    tokens: int
    cold_penalty: float  # for a short request, over the same on a loaded model
    afresh: float
    warm: float
    after_swap: float


def ask(client, model, messages):
    body = {"model": model, "messages": messages, "max_tokens": 1, "temperature": 0}
    return client.post(CHAT, json=body).raise_for_status().json()


def greet(client, model):
    """The first token differs each time, so that a cold request and a warm one find equally little cached."""
    ask(client, model, [{"role": "system", "content": chr(ord("A") + next(_numbers) % 26)}, user("Hello")])


def user(text):
    return {"role": "user", "content": text}


class Conversation:
    """With the model `a`, after a system prompt of about this many tokens."""

    def __init__(self, client, tokens):
        count = tokens // TOKENS_PER_NOTE
        notes = (f"Shelf {100 + index} holds {200 + (index * 7 + count) % 800} old books." for index in range(count))
        self._client, self._messages = client, [{"role": "system", "content": " ".join(notes)}]
        self.sizes = []  # of each turn's prompt

    def take_turn(self):
        self._messages.append(user(f"What does shelf {100 + len(self._messages)} hold?"))
        answer = ask(self._client, "a", self._messages)
        self.sizes.append(answer["usage"]["prompt_tokens"])
        self._messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})


def measure(client, tokens, rounds, settle=lambda: None):
    def swap_out():
        settle()
        greet(client, "b")
        settle()

    penalties = []
    greet(client, "a")  # a model's very first load also fills the system's caches
    for _ in range(max(rounds, 3)):
        swap_out()
        cold = timed(greet, client, "a")
        settle()
        penalties.append(cold - timed(greet, client, "a"))
    talk = Conversation(client, tokens)
    afresh, warm, after_swap = timed(talk.take_turn), [], []
    for _ in range(rounds):
        settle()
        warm.append(timed(talk.take_turn))
        swap_out()
        after_swap.append(timed(talk.take_turn))
    return Times(talk.sizes[0], median(penalties), afresh, median(warm), median(after_swap))


def against_targets(engine, times):
    what, ours = f"First token after a swap, {times.tokens:,} tokens, {engine}", f"{times.after_swap:.2f} s"
    allowed = times.cold_penalty + 1.3 * times.warm
    baseline = f"cold-start penalty, {times.cold_penalty:.2f} s, and 1.3 warm turns of {times.warm:.2f} s"
    yield Row(what, ours, baseline, f"{times.after_swap / allowed:.2f} times", "at most 1", times.after_swap <= allowed)
    sooner = times.afresh / times.after_swap
    yield Row(
        what, ours, f"reading afresh, {times.afresh:.1f} s", f"{sooner:.1f} times sooner", "at least 20", sooner >= 20
    )


def against_peer(engine, ours, peer, theirs):
    for what, own, other in (
        (f"First token after a swap, {ours.tokens:,} tokens", ours.after_swap, theirs.after_swap),
        ("Cold-start penalty", ours.cold_penalty, theirs.cold_penalty),
    ):
        yield Comparison(f"{what}, {engine}", f"{own:.2f} s", f"{peer}, {other:.2f} s", f"{own / other:.2f} times")


def after_swap(router, tokens=4000, rounds=5):
    if missing := [program for program in ("llama-server", "ollama") if not shutil.which(program)]:
        sys.exit(f"This benchmark needs {' and '.join(missing)} on PATH.")
    files = peers.two_models(router.folder / "gguf")
    llama = f"llama-server --port ${{PORT}} --ctx-size {peers.CONTEXT_TOKENS} --slot-save-path ${{PROMPT_STORE}} -m"
    engines = {
        "built-in": ({name: {"model": SMOLLM} for name in "ab"}, router.wait_for_spare),
        "llama-server": ({name: {"command": f"{llama} gguf/{name}.gguf"} for name in "ab"}, lambda: None),
    }
    ours = {}
    for engine, (models, settle) in engines.items():
        router.start(max_resident_models=1, models=models).client.timeout = 600
        ours[engine] = measure(router.client, tokens, rounds, settle)
        router.stop()
        yield from against_targets(engine, ours[engine])
    for peer, start in (("Ollama", peers.ollama), ("llama.cpp's router", peers.llama_router)):
        with start(files, router.folder / start.__name__) as client:
            theirs = measure(client, tokens, min(rounds, 2))  # each of their rounds reads the conversation again
        for engine, times in ours.items():
            yield from against_peer(engine, times, peer, theirs)
