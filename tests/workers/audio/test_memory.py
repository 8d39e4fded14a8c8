"""An audio worker asks before it grows, makes do with less, and gives it all back. The test plays the router."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mlx.core as mx
import pytest

from tests.workers.audio.checkpoints import tiny_qwen3_asr
from tests.workers.audio.clients import clip_pcm, error_of, serving, silence, wait_until, wav
from workers.audio.runner import Cost
from workers.contract.protocol import HANDED_BACK_HEADER, PRIORITY_HEADER
from workers.media.sound import from_pcm

pytestmark = pytest.mark.slow

MB = 10**6
TEXT = "The weather is nice today, so we walk. " * 6


class Charged:
    """A worker that begins with no room to spare."""

    def __init__(self, served, threads):
        self.served, self.worker, self.submit = served, served.worker, threads.submit

    def allow(self, want, size_bytes, most_bytes=None, make_way=False):
        self.worker.send(
            "allow", serial=want["serial"], bytes=size_bytes, most_bytes=most_bytes, coming=False, make_way=make_way
        )

    def grant_until_rest(self, free_bytes=10**12, **fields):
        """Answers each `want` with as much as is free. Returns the largest, and the `rest`."""
        largest = 0
        for message in self.worker.messages:
            if message["op"] == "rest":
                return largest, message["bytes"]
            if message["op"] == "want":
                largest = max(largest, message["bytes"])
                self.allow(message, min(message["bytes"], free_bytes), **fields)
        raise AssertionError("the worker has exited")


@contextmanager
def charged(kind, folder, **spec):
    with ThreadPoolExecutor() as threads, serving(kind, folder, charge_bytes=1, **spec) as served:
        yield Charged(served, threads)


@pytest.fixture(scope="module")
def soprano(soprano_folder):
    with charged("tts", soprano_folder) as soprano:
        yield soprano


def passages_of(response):
    return response.text.count("speech.audio.delta")


def speak(soprano, text=TEXT):
    return soprano.submit(soprano.served.speak, input=text, response_format="wav", stream_format="sse")


def test_short_room_gives_a_shorter_passage_and_measuring_it_corrects_the_estimate(soprano):
    answer = speak(soprano)
    guess = soprano.worker.expect("want")
    soprano.allow(guess, guess["bytes"] - 170 * MB)
    soprano.grant_until_rest(free_bytes=guess["bytes"] - 170 * MB)
    assert passages_of(answer.result()) == 2
    answer = speak(soprano)
    corrected, resting = soprano.grant_until_rest()
    assert passages_of(answer.result()) == 1
    assert resting < corrected < guess["bytes"] - 170 * MB


def test_a_request_waits_for_memory_says_so_and_goes_on_when_it_comes(soprano):
    answer = speak(soprano, "Hello.")
    want = soprano.worker.expect("want")
    assert want["waiting"] == 1
    soprano.allow(want, 1)
    for _ in range(3):
        soprano.worker.expect("progress")
    assert not answer.done()
    soprano.allow(want, want["bytes"])
    soprano.grant_until_rest()
    assert passages_of(answer.result()) == 1


def test_a_request_that_waits_is_handed_back_when_the_worker_must_make_way(soprano):
    answer = speak(soprano)
    soprano.grant_until_rest(free_bytes=1, make_way=True)
    assert (answer.result().status_code, HANDED_BACK_HEADER in answer.result().headers) == (503, True)


def test_a_request_that_could_never_fit_is_refused_with_the_figures(soprano):
    answer = speak(soprano)
    soprano.grant_until_rest(free_bytes=1, most_bytes=50 * MB)
    assert "the most that it can get is 50 MB" in error_of(answer.result(), 507)


def test_short_room_gives_shorter_pieces_of_a_recording_and_higher_priority_goes_between_them(tmp_path):
    def hear(seconds, priority):
        files, fields = (
            {"file": wav((clip_pcm() + silence(1))[: 2 * 16_000 * 4] * (seconds // 4))},
            {"response_format": "ndjson"},
        )
        answer = model.served.http.post(
            "/v1/audio/transcriptions", files=files, data=fields, headers={PRIORITY_HEADER: priority}
        )
        order.append(priority)
        return len(json.loads(answer.text)["segments"])

    order = []
    with charged("stt", tiny_qwen3_asr(tmp_path), float32=True) as model:
        answer = model.submit(hear, 28, "normal")
        want = model.worker.expect("want")
        model.allow(want, want["bytes"] - 170 * MB)
        model.grant_until_rest(free_bytes=want["bytes"] - 170 * MB)
        assert answer.result() > 1

        order.clear()
        answers = [model.submit(hear, 40, "low")]
        want = model.worker.expect("want")
        for priority in ("low", "normal", "high"):
            answers.append(model.submit(hear, 4, priority))
            while want["waiting"] < len(answers):
                want = model.worker.expect("want")
        model.allow(want, want["bytes"])
        model.grant_until_rest()
        wait_until(lambda: len(order) == 4)
        assert order == ["high", "normal", "low", "low"]


def test_the_first_guess_covers_the_convolutions_of_an_encoder_as_wide_as_qwen3_asrs(tmp_path):
    from mlx_audio.stt.utils import load_model

    model = load_model(tiny_qwen3_asr(tmp_path, channels=480))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    model.generate(from_pcm(clip_pcm()[:32_000]))
    assert 0.7 < (mx.get_peak_memory() - before) / Cost.from_weights(model).of(1) < 1.2
