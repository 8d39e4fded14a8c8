"""How much of an agent's session is read or written twice, seen from outside a real router.

    python -m tests.bench.agent_trace qwen3_5 --short --kind vlm --dialect messages

It prints each request's counts, and exits non-zero if a target is missed. `--peers` sends the same requests to
mlx_lm.server, and for `smollm` also to llama.cpp's router and Ollama. Only the seconds need a quiet machine.
"""

import argparse
import contextlib
import itertools
import json
import math
import operator
import os
import re
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.bench import agent_script, peers
from tests.bench.common import quick_command
from tests.support import families
from tests.support.models import SMOLLM, snapshot
from tests.support.router import CHAT, Router, files_under, wait_for

MOST_READ = 1.1  # times the fewest possible
MOST_WRITTEN = 1.3  # times what is finally stored
MOST_READ_AGAIN_TOKENS = 255  # by any one request
LOGPROB_NOISE = 0.01
NEAR_TIE = 1e-4
WATCH_SECONDS = 0.02
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # on the generated checkpoints' small matrices, a second only spins


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    cached_tokens: int | None  # None where the server doesn't say
    text: str
    logprobs: tuple = ()
    lead: float = math.inf  # the least by which a token's log probability beat the next best

    def is_like(self, other):
        pairs = zip(self.logprobs, other.logprobs, strict=True)
        return self.text == other.text and all(abs(ours - theirs) < LOGPROB_NOISE for ours, theirs in pairs)


@dataclass
class Step:
    request: agent_script.Request
    tokens: int
    fewest_tokens: int  # that must be read: those past the longest start that any earlier prompt shares
    cold: Answer | None = None
    answer: Answer | None = None
    seconds: float = 0.0

    @property
    def read_tokens(self):
        return self.answer.prompt_tokens - self.answer.cached_tokens

    def __str__(self):
        label = self.request.label + (", after a swap" if self.request.after_swap else "")
        return f"{label}: read {self.read_tokens:,} of {self.tokens:,} tokens, and the fewest is {self.fewest_tokens:,}"


@dataclass
class Trace:
    steps: list = field(default_factory=list)
    written_bytes: int = 0
    stored_bytes: int = 0

    @property
    def read_tokens(self):
        return sum(step.read_tokens for step in self.steps)

    @property
    def fewest_tokens(self):
        return sum(step.fewest_tokens for step in self.steps)

    def misses(self, can_be_cut=True):
        """For an edit, state that can't be cut may go back to the user's message before the edited one."""
        turns = [step for step in self.steps if step.request.messages[-1]["role"] == "user" and step.request.tools]
        for step in self.steps:
            allowed_tokens = step.fewest_tokens
            if not can_be_cut and step.request.label.endswith("edited"):
                allowed_tokens = step.tokens - turns[turns.index(step) - 2].tokens
            if step.answer.prompt_tokens != step.tokens:
                yield f"{step}; but its prompt had {step.answer.prompt_tokens:,} tokens"
            if step.read_tokens > allowed_tokens + MOST_READ_AGAIN_TOKENS:
                yield str(step)
            if step.cold and not (step.cold.text and step.answer.is_like(step.cold)):
                yield f"{step}; it gave {step.answer}, and a cold run {step.cold}"
            if step.cold and step.cold.lead < NEAR_TIE:
                yield f"{step}; a near tie makes its text no evidence"
        if self.read_tokens > MOST_READ * self.fewest_tokens:
            yield f"read {self.read_tokens:,} tokens in all, and the fewest is {self.fewest_tokens:,}"
        if not self.stored_bytes or self.written_bytes > MOST_WRITTEN * self.stored_bytes:
            yield f"wrote {self.written_bytes:,} bytes, and {self.stored_bytes:,} are stored"

    @property
    def reading(self):
        ratio, seconds = self.read_tokens / self.fewest_tokens, sum(step.seconds for step in self.steps)
        return (
            f"Read {self.read_tokens:,} for the fewest {self.fewest_tokens:,} ({ratio:.3f} times), in {seconds:.0f} s."
        )

    def __str__(self):
        written = self.written_bytes / max(1, self.stored_bytes)
        compared = [step.answer.is_like(step.cold) for step in self.steps if step.cold]
        return (
            f"{len(self.steps)} requests of up to {max(step.tokens for step in self.steps):,} tokens. "
            f"{self.reading} "
            f"Wrote {self.written_bytes:,} bytes for {self.stored_bytes:,} stored ({written:.2f} times), "
            f"which is {self.stored_bytes / self.fewest_tokens:,.0f} for each new token. "
            f"{sum(compared)} of {len(compared)} answers are a cold run's."
        )


def _post(client, path, body):
    response = client.post(path, json=body, timeout=1800)
    assert response.status_code == 200, response.text
    return response.json()


def ask_chat(client, model, request, **fields):
    answer = _post(client, CHAT, {"model": model, **agent_script.as_chat(request), **fields})
    (choice,), usage = answer["choices"], answer["usage"]
    tokens = (choice.get("logprobs") or {}).get("content") or []
    # The tokens come first, since what a random gpt-oss writes stands in a header, which is no part of the text.
    text = "".join(each["token"] for each in tokens) or choice["message"].get("content")
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens")
    lead = min((each["logprob"] - each["top_logprobs"][1]["logprob"] for each in tokens), default=math.inf)
    return Answer(usage["prompt_tokens"], cached, text, tuple(each["logprob"] for each in tokens), lead)


def _ask_responses(client, model, request):
    answer = _post(client, "/v1/responses", {"model": model, **agent_script.as_responses(request)})
    text = "".join(part["text"] for item in answer["output"] for part in item.get("content") or item["summary"])
    return Answer(answer["usage"]["input_tokens"], answer["usage"]["input_tokens_details"]["cached_tokens"], text)


def _ask_messages(client, model, request):
    answer = _post(client, "/v1/messages", {"model": model, **agent_script.as_messages(request)})
    text = "".join(block.get("thinking") or block.get("text", "") for block in answer["content"])
    cached = answer["usage"]["cache_read_input_tokens"]
    return Answer(answer["usage"]["input_tokens"] + cached, cached, text)


def ask(router, dialect, model, request):
    if dialect == "chat":
        return ask_chat(router.client, model, request, logprobs=True, top_logprobs=2)
    if dialect != "ollama":
        return {"responses": _ask_responses, "messages": _ask_messages}[dialect](router.client, model, request)
    # Ollama's answers have no field for what was cached, so that comes from the router's counters.
    before = {name: router.metric(f"{name}_tokens_total") for name in ("prompt", "cached")}
    answer = _post(router.client, "/api/chat", {"model": model, **agent_script.as_ollama(request)})
    wait_for(lambda: router.metric("prompt_tokens_total") > before["prompt"])
    cached = round(router.metric("cached_tokens_total") - before["cached"])
    text = answer["message"].get("thinking", "") + answer["message"]["content"]
    return Answer(answer["prompt_eval_count"], cached, text)


def _shared_length(one, other):
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


def plan(client, model, requests):
    """The steps, with the fewest tokens that each must read. An answer needs the last one read in any case."""
    steps, earlier = [], [[]]
    for request in requests:
        tokens = _post(client, "/tokenize", {"model": model, **agent_script.as_chat(request)})["tokens"]
        shared = max(_shared_length(tokens, each) for each in earlier)
        steps.append(Step(request, len(tokens), max(1, len(tokens) - shared)))
        earlier.append(tokens)
    return steps


def play(steps, ask_one, swap):
    for step in steps:
        if step.request.after_swap:
            swap()
        began = time.perf_counter()
        step.answer = ask_one(step.request)
        step.seconds = time.perf_counter() - began


@contextlib.contextmanager
def keeping_every_file(store, kept):
    """Links each file that appears in `store` into `kept`, where it outlasts being deleted or replaced."""
    kept.mkdir()
    done, seen = threading.Event(), set()

    def look():
        for path in files_under(store, "*"):
            with contextlib.suppress(FileNotFoundError):
                if (inode := path.stat().st_ino) not in seen:
                    os.link(path, kept / str(inode))
                    seen.add(inode)

    def watch():
        while not done.wait(WATCH_SECONDS):
            look()

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        look()


def _bytes_under(folder):
    return sum(path.stat().st_size for path in files_under(folder, "*"))


def run(router, model, requests, kind="chat", dialect="chat", cold_runs=6, options=None, env=ONE_THREAD):
    """`cold_runs` requests are also answered without a cache: the last, those that follow a swap, and then others."""
    store, kept = router.folder / "store", router.folder / "written"
    entry = {"model": str(model), "kind": kind, "options": options or {}, "env": env}
    models = {
        "agent": entry,
        "cold": entry | {"options": entry["options"] | {"prompt_cache_bytes": 0}},
        "other": {"command": quick_command("other")},
    }
    router.start(max_resident_models=1, spare_workers=0, prompt_store_dir=str(store), models=models)
    trace = Trace(plan(router.client, "cold", requests))
    last, *earlier = reversed(trace.steps)
    for step in [last, *sorted(earlier, key=lambda step: not step.request.after_swap)][:cold_runs]:
        step.cold = ask(router, dialect, "cold", step.request)
        assert step.cold.cached_tokens == 0

    def swap():
        router.ask("other").raise_for_status()
        assert router.model("agent")["state"] == "unloaded"

    with keeping_every_file(store, kept):
        play(trace.steps, lambda request: ask(router, dialect, "agent", request), swap)
        swap()
    trace.written_bytes, trace.stored_bytes = _bytes_under(kept), _bytes_under(store)
    return trace


def _on_peer(trace, client, cached_tokens=None):
    """The same requests to another server, which swaps for its model `b`."""

    def ask_one(request):
        answer = ask_chat(client, "a", request)
        return replace(answer, cached_tokens=cached_tokens()) if cached_tokens else answer

    greeting = agent_script.Request("a swap", [{"role": "user", "content": "Hello"}], [])
    theirs = Trace([Step(step.request, step.tokens, step.fewest_tokens) for step in trace.steps])
    play(theirs.steps, ask_one, lambda: ask_chat(client, "b", greeting))
    return theirs


def on_peers(trace, model, folder, is_smollm):
    with peers.mlx_lm_server(model, folder / "mlx_lm", **({} if is_smollm else ONE_THREAD)) as client:
        yield "mlx_lm.server", _on_peer(trace, client)
    if not is_smollm:
        return
    files = peers.two_models(folder / "gguf")
    with peers.llama_router(files, folder / "llama") as client:
        yield "llama.cpp's router", _on_peer(trace, client)

    def from_its_log():
        """Its answers don't say what was cached."""
        return int(re.findall(r"loading cache slot.* used=(\d+)", (folder / "ollama/server.log").read_text())[-1])

    with peers.ollama(files, folder / "ollama", OLLAMA_DEBUG="1") as client:
        yield "Ollama", _on_peer(trace, client, from_its_log)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=[*families.FAMILIES, "smollm"])
    parser.add_argument("--short", action="store_true", help="about 3,500 tokens, not over 32,000")
    parser.add_argument("--kind", choices=("chat", "vlm"), default="chat")
    parser.add_argument("--dialect", choices=("chat", "responses", "messages", "ollama"), default="chat")
    parser.add_argument("--options", type=json.loads, help="the model's options, as JSON")
    parser.add_argument("--cold-runs", type=int, default=7, metavar="N", help="answers to compare; each reads afresh")
    parser.add_argument("--keep", type=Path, help="a new folder to leave the model, the log and the requests in")
    parser.add_argument("--peers", action="store_true", help="also run the other servers")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Router((given.keep or Path(folder)).absolute()) as router:
        if is_smollm := given.family == "smollm":
            model, settings = snapshot(SMOLLM), {"cold_runs": 0, "env": {}}
            requests = list(map(agent_script.without_tools, agent_script.session(agent_script.SMALL_CONTEXT)))
        else:
            model = families.build(router.folder / given.family, given.family)
            settings = {"cold_runs": given.cold_runs}
            requests = list(agent_script.session(agent_script.SHORT if given.short else agent_script.LONG))
        bodies = {each.label: agent_script.as_chat(each) for each in requests}
        (router.folder / "requests.json").write_text(json.dumps(bodies))
        trace = run(router, model, requests, given.kind, given.dialect, options=given.options, **settings)
        router.stop()
        misses = [f"MISSED: {each}" for each in trace.misses(given.family in ("qwen3", "smollm"))]
        print(*(f"{step} ({step.seconds:.1f} s)" for step in trace.steps), *misses, trace, sep="\n", flush=True)
        for name, theirs in on_peers(trace, model, router.folder, is_smollm) if given.peers else ():
            print(f"{name}: {theirs.reading}", flush=True)
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
