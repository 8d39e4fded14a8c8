"""Tokens a second through each dialect, and with a schema, beside plain chat completions from the same worker."""

import itertools
import json
import time
from statistics import median

from tests.bench.common import Comparison, Row
from tests.support.models import SMOLLM
from tests.support.router import CHAT

ROUNDS = 36
TOKENS = 16
PROMPT = "Write a long story about a lighthouse."
MESSAGES = [{"role": "user", "content": PROMPT}]
# A long string keeps the answer going to the limit, and allows most tokens at each step, which is a mask's worst case.
SCHEMA = {"type": "object", "properties": {"story": {"type": "string", "minLength": 400}}, "required": ["story"]}
_CHAT = {"messages": MESSAGES, "max_tokens": TOKENS, "temperature": 0}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "story", "schema": SCHEMA}}


def _chat_text(event):
    return event.get("choices") and event["choices"][0]["delta"].get("content")


# The path, the body, and how to find the text in an event.
PLAIN = (CHAT, _CHAT, _chat_text)
WAYS = {
    "through chat completions again, which shows the noise": PLAIN,
    "through Responses": (
        "/v1/responses",
        {"input": PROMPT, "max_output_tokens": TOKENS, "temperature": 0},
        lambda event: event.get("delta"),
    ),
    "through Messages": ("/v1/messages", _CHAT, lambda event: event.get("delta", {}).get("text")),
    "through Ollama's API": (
        "/api/chat",
        {"messages": MESSAGES, "options": {"num_predict": TOKENS, "temperature": 0}},
        lambda event: event["message"]["content"],
    ),
    "with a schema": (CHAT, _CHAT | {"response_format": _FORMAT}, _chat_text),
}


def tokens_per_second(client, path, body, text_in):
    """The pieces at either end don't count: the first may hold several tokens, and the last follows with no step."""
    times = []
    with client.stream("POST", path, json={"model": "chat", "stream": True, **body}) as response:
        for line in response.raise_for_status().iter_lines():
            if (data := line.removeprefix("data: ")).startswith("{") and text_in(json.loads(data)):
                times.append(time.perf_counter())
    assert len(times) > TOKENS * 0.8, f"{path} gave only {len(times)} pieces of text"
    steady = times[1:-1]
    return (len(steady) - 1) / (steady[-1] - steady[0])


def dialects(router, rounds=ROUNDS):
    router.start(spare_workers=0, models={"chat": {"model": SMOLLM}})
    ways = [("plain", PLAIN), *WAYS.items()]
    rates = {name: [] for name, _ in ways}
    for number in range(rounds + 1):  # each round starts with another way, and the first only warms up
        for name, way in itertools.islice(itertools.cycle(ways), number, number + len(ways)):
            rates[name].append(tokens_per_second(router.client, *way))
    plain = rates.pop("plain")[1:]
    for name, (_, *own) in rates.items():
        ratio = median(ours / theirs for ours, theirs in zip(own, plain, strict=True))
        allowed = 0.10 if name == "with a schema" else 0.02
        figures = f"{median(own):.1f}", f"chat completions, {median(plain):.1f}", f"{ratio - 1:+.1%}"
        if WAYS[name] is PLAIN:
            yield Comparison(f"Tokens a second {name}", *figures)
        else:
            yield Row(f"Tokens a second {name}", *figures, f"within {allowed:.0%}", ratio >= 1 - allowed)
