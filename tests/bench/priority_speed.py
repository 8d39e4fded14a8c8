"""What an urgent conversation waits beside a batch, and how much of a pipeline's loading prefetch hides."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.bench.common import Row, quick_command, timed
from tests.support import main_job
from tests.support.audio import CLIP
from tests.support.router import CHAT, wait_for

BATCH = 200
TURNS = 2
HIGH = {"X-Priority": "high"}
LOAD_SECONDS, STEP_SECONDS = 0.5, 1.0
LEARNING_ROUNDS, MEASURED_ROUNDS = 2, 3


def chat(router, text, headers=None):
    body = {"model": "chat", "messages": [{"role": "user", "content": text}], "max_tokens": 8, "temperature": 0}
    return router.client.post(CHAT, json=body, headers=headers, timeout=600).raise_for_status()


def spoken_turn(router, number):
    """The prompts differ, or the prompt cache would flatter later turns."""
    files = {"file": CLIP.read_bytes()}
    heard = router.client.post("/v1/audio/transcriptions", data={"model": "whisper"}, files=files, headers=HIGH)
    chat(router, f"{number}. {heard.raise_for_status().json()['text']}", HIGH)
    speech = {"model": "voice", "input": "Enjoy the walk.", "voice": "alloy"}
    router.client.post("/v1/audio/speech", json=speech, headers=HIGH).raise_for_status()


def seconds_in(answer, *parts):
    timings = (part.strip().split(";dur=") for part in answer.headers["Server-Timing"].split(","))
    return sum(float(milliseconds) / 1000 for name, milliseconds in timings if name in parts)


@contextlib.contextmanager
def batch_running(router, size):
    """Yields the time that each request of the batch has run for, as they end.

    Each is followed by another, so that the batch keeps its size. What is left at the end is dropped.
    """
    ran_seconds, is_over = [], threading.Event()

    def send(index):
        while not is_over.is_set():
            began = time.perf_counter()
            answer = chat(router, f"Write a sentence about the number {index}.")
            index += size
            ran_seconds.append(time.perf_counter() - began - seconds_in(answer, "queue", "load"))

    with ThreadPoolExecutor(size) as threads:
        for index in range(size):
            threads.submit(send, index)
        try:
            wait_for(lambda: ran_seconds, 300)
            yield ran_seconds
        finally:
            is_over.set()
            router.unload("chat", force="true")


def urgent_turn(router, batch=BATCH, turns=TURNS):
    """Real Whisper and SmolLM2, and a generated speech model. The batch has the default priority."""
    speech_and_chat = main_job.models(router.folder)
    for label, slots, pinned in (("room for two of its three models", 2, False), ("all three pinned", 3, True)):
        models = {name: entry | {"pinned": pinned} for name, entry in speech_and_chat.items()}
        router.start(max_resident_models=slots, models=models)
        spoken_turn(router, 0)
        quiet = median(timed(spoken_turn, router, number + 1) for number in range(turns))
        with batch_running(router, batch) as ran_seconds:
            beside = median(timed(spoken_turn, router, number + 100) for number in range(turns))
        bound = 2 * quiet + median(ran_seconds)
        yield Row(
            f"A high spoken turn beside {batch} chats, {label}",
            f"{beside:.1f} s",
            f"{quiet:.1f} s when quiet; a running request takes {median(ran_seconds):.1f} s",
            f"{beside / bound:.2f} of the bound",
            "at most twice the quiet time plus one running request",
            beside <= bound,
        )
        router.stop()


def later_steps_waited(router, rounds, **settings):
    """Seconds that the second and third steps waited. With room for all three, each round finds them expired."""
    has_room = settings["max_resident_models"] == 3
    router.start(models={name: {"command": quick_command(name, LOAD_SECONDS)} for name in "abc"}, **settings)
    waits = []
    for _ in range(LEARNING_ROUNDS + rounds):
        answers = [router.ask(name, sleep=STEP_SECONDS, keep_alive=0 if has_room else "1h") for name in "abc"]
        waits.append(sum(seconds_in(answer.raise_for_status(), "queue", "load") for answer in answers[1:]))
        if has_room:
            router.unload("a")  # it was prefetched for the next round, which is to start cold
            router.wait_until("c", state="unloaded")
    router.stop()
    return sum(waits[LEARNING_ROUNDS:])


def pipeline(router, rounds=MEASURED_ROUNDS):
    """Three stand-ins, each of whose steps outlasts a load."""
    for label, mode, slots, target in (("room for all", "free", 3, 0.9), ("room for two", "swap", 2, 0.6)):
        without, with_it = (
            later_steps_waited(router, rounds, prefetch=each, max_resident_models=slots) for each in ("off", mode)
        )
        hidden = 1 - with_it / without
        yield Row(
            f"Load waits of a pipeline's later steps, `prefetch: {mode}`, {label}",
            f"{with_it:.2f} s",
            f"{without:.2f} s with `off`",
            f"{hidden:.0%} hidden",
            f"at least {target:.0%}",
            hidden >= target,
        )
