"""What the engine does when the router grants too little. The sizes here are MLX's and the cache's exact counts.

`tests/e2e/test_budget_inside.py` has the same on real models, as the operating system sees it.
"""

import gc
import threading

import mlx.core as mx
import pytest

from tests.support.router import wait_for
from tests.workers.engine.rig import Rig, prompt
from tests.workers.engine.tiny import WIDE
from workers.runtime.allowance import Allowance, HandedBack
from workers.text.engine.charge import POOL_BYTES
from workers.text.engine.interface import Ended, Token

pytestmark = pytest.mark.slow

MB = 2**20


@pytest.fixture(autouse=True)
def _exact_sizes(monkeypatch):
    def held_bytes(memory):
        return mx.get_active_memory() + mx.get_cache_memory() + memory.count_cached()

    monkeypatch.setattr(Allowance, "held_bytes", held_bytes)


@pytest.fixture(scope="module")
def wide(checkpoint):
    return checkpoint(**WIDE)


@pytest.fixture
def peaks(monkeypatch):
    """The engine resets MLX's peak for each step, so they are collected here."""
    found, reset = [], mx.reset_peak_memory
    reset()
    monkeypatch.setattr(mx, "reset_peak_memory", lambda: (found.append(mx.get_peak_memory()), reset()))
    return found


def is_waiting(rig):
    return rig.said("want") and rig.said("want")[-1]["waiting"]


@pytest.mark.parametrize("kind", ["chat", "vlm"])
def test_a_burst_waits_its_turn_within_the_charge_and_the_charge_falls_afterwards(kind, wide, reference, peaks):
    asked = [prompt(5 + 3 * seed, seed) for seed in range(8)]
    expected = [reference(wide, tokens, 4) for tokens in asked]
    with Rig(wide, kind, room_bytes=90 * MB, prompt_cache_bytes=0) as rig:
        peaks.clear()
        with rig.paused():
            answers = [rig.ask(tokens, 4) for tokens in asked]
        assert [answer.tokens for answer in answers] == expected
        assert rig.resting_bytes + 40 * MB < max(peaks) <= rig.limit_bytes
        assert max(message["waiting"] for message in rig.said("want")) >= 3
        wait_for(lambda: rig.said("want", "rest")[-1]["op"] == "rest")
        assert rig.said("rest")[-1]["bytes"] < rig.resting_bytes + MB


def test_max_tokens_is_not_reserved(wide):
    with Rig(wide, room_bytes=1000 * MB) as rig:
        answer = rig.ask(prompt(5), 50_000)
        wait_for(lambda: len(answer.so_far) > 5)
        answer.running.cancel()
        assert max(message["bytes"] for message in rig.said("want")) < rig.resting_bytes + 60 * MB


def test_a_prompt_that_could_never_fit_is_refused_with_the_figures_and_what_they_say_fits(wide):
    with Rig(wide, room_bytes=45 * MB) as rig:
        rig.messages.clear()
        refused = rig.ask(prompt(5000))
        error = refused.last.error
        assert (error.status, error.code, refused.is_admitted) == (400, "context_length_exceeded", False)
        assert error.fields["prompt_tokens"] == 5000
        assert f"{rig.most_bytes / 1e6:,.0f} MB" in str(error)
        assert all(message["bytes"] <= rig.resting_bytes + MB for message in rig.said("want"))
        assert error.fields["context_length"] > 30
        assert rig.ask(prompt(error.fields["context_length"]), 1).tokens


def test_a_lone_answer_that_runs_out_of_room_ends_with_length(wide, peaks):
    with Rig(wide, room_bytes=POOL_BYTES + 21 * MB) as rig:
        answer = rig.ask(prompt(3), None)
        assert answer.last.reason == "length"
        assert len(answer.tokens) > 10
        assert max(peaks[1:]) <= rig.limit_bytes


def test_answers_that_outgrow_the_room_together_take_turns_and_lose_nothing(wide, reference):
    with Rig(wide, room_bytes=500 * MB, prompt_cache_bytes=0) as rig:

        def shrink(answer):
            if len(answer.so_far) == 5 and isinstance(answer.events[-1], Token):
                rig.limit_bytes = rig.host.memory._charge_bytes = rig.resting_bytes + POOL_BYTES + 30 * MB

        with rig.paused():
            answers = [rig.ask(prompt(5, seed), 20, shrink) for seed in range(3)]
        assert [answer.tokens for answer in answers] == [reference(wide, prompt(5, seed), 20) for seed in range(3)]
        order = [answer for answer, event in rig.log if isinstance(event, Token) and answer in answers]
        assert order[:3] == answers
        assert order[-10:] == answers[-1:] * 10


def test_cached_prompts_are_given_up_for_room_and_are_saved(wide, tmp_path):
    with Rig(wide, store=tmp_path / "model", room_bytes=POOL_BYTES + 50 * MB) as rig:
        first, second = prompt(280), prompt(280, 1)
        assert rig.ask(first, 1).tokens
        assert rig.ask(second, 1).tokens
        assert rig.ask(first, 1).last.cached_tokens == 279
        wait_for(lambda: {"op": "store", "event": "hit"} in rig.messages)


def test_a_conversation_that_fits_only_once_goes_on_from_its_cache(wide):
    with Rig(wide, room_bytes=POOL_BYTES + 45 * MB) as rig:
        assert rig.ask(prompt(260), 1).tokens
        assert rig.ask([*prompt(260), 5, 6], 1).last.cached_tokens == 260


def test_a_prompt_that_shares_little_with_the_entry_it_takes_does_not_keep_the_rest_of_it(wide):
    with Rig(wide, room_bytes=POOL_BYTES + 26 * MB) as rig:
        assert rig.ask(prompt(5), 1).tokens
        later = rig.ask(prompt(40), 1)
        assert (len(later.tokens), later.last.cached_tokens) == (1, 5)


def test_steps_through_a_prompt_are_smaller_where_room_is_short(checkpoint, reference):
    folder = checkpoint(hidden_size=16, intermediate_size=8192)
    with Rig(folder, room_bytes=POOL_BYTES + 10 * MB, prefill_step_size=512) as rig:
        steps, read = [], rig.engine._backend.read
        rig.engine._backend.read = lambda each, stops: steps.append(stops[0] - each[0].position) or read(each, stops)
        assert rig.ask(prompt(400), 2).tokens == reference(folder, prompt(400), 2)
        assert max(steps) <= 128
        rig.allow(500 * MB)
        assert rig.ask(prompt(400, 1), 2).tokens
        assert steps[-1] > 390


def test_logits_for_the_whole_of_a_prompts_last_step_do_not_pass_the_charge(checkpoint, peaks):
    folder = checkpoint(hidden_size=16, intermediate_size=16, vocab_size=100_000)  # 400 kB for each token
    with Rig(folder, "vlm", room_bytes=POOL_BYTES + 20 * MB, prefill_step_size=512) as rig:
        peaks.clear()
        assert all(rig.ask(prompt(length, length), 2).tokens for length in (300, 60))
        assert max(peaks[1:]) <= rig.limit_bytes


def test_work_outside_the_engine_gets_its_memory_however_many_requests_follow(wide, threads):
    with Rig(wide, room_bytes=POOL_BYTES + 45 * MB, prompt_cache_bytes=0) as rig:
        prepared, answers = threading.Event(), []

        def ask_again(answer=None):
            if (answer is None or isinstance(answer.events[-1], Ended)) and not prepared.is_set():
                answers.append(rig.ask(prompt(5), 3, ask_again))

        def prepare():
            patience = len(answers) + 40
            with rig.host.memory.hold(40 * MB, lambda: len(answers) > patience):
                prepared.set()

        with rig.paused():
            for _ in range(4):
                ask_again()
        wait_for(lambda: is_waiting(rig))
        threads.submit(prepare).result(60)
        assert all(answer.tokens for answer in answers)


def test_a_request_waits_for_room_that_another_model_has(wide):
    with Rig(wide, room_bytes=100 * MB) as rig:
        rig.allow(0, most_room_bytes=100 * MB)
        answer = rig.ask(prompt(5))
        wait_for(lambda: is_waiting(rig))
        assert not answer.is_admitted
        rig.allow(100 * MB)
        assert answer.tokens


def test_making_way_hands_back_what_has_not_begun_and_sets_the_rest_aside_with_the_weights(wide, reference):
    with Rig(wide, room_bytes=500 * MB) as rig:
        rig.allow(POOL_BYTES + 21 * MB, most_room_bytes=500 * MB)
        with rig.paused():
            begun, waiting = rig.ask(prompt(3), 80), rig.ask(prompt(3, 1))
        wait_for(lambda: is_waiting(rig) == 2)
        assert isinstance(begun.events[-1], Token)
        rig.allow(POOL_BYTES + 21 * MB, most_room_bytes=500 * MB, make_way=True)
        assert isinstance(waiting.last.error, HandedBack)
        assert not waiting.is_admitted
        wait_for(lambda: rig.host.memory.held_bytes() < rig.resting_bytes - 0.95 * rig.engine._backend.weights_bytes)
        assert 0 < len(begun.so_far) < 80
        rig.allow(500 * MB)
        assert begun.tokens == reference(wide, prompt(3), 80)


def test_a_lower_prompt_gives_up_its_memory_to_higher_work(wide, reference):
    with Rig(wide, room_bytes=POOL_BYTES + 32 * MB, prefill_step_size=16, prompt_cache_bytes=0) as rig:
        high, read = [], rig.engine._backend.read

        def watched(jobs, stops):
            if stops == (32,) and not high:
                high.append(rig.ask(prompt(5, 1), 2, priority="high"))
            return read(jobs, stops)

        rig.engine._backend.read = watched
        low = rig.ask(prompt(80), 2, priority="low")
        assert low.tokens == reference(wide, prompt(80), 2)
        assert [answer for answer, event in rig.log if isinstance(event, Ended)][-2:] == [high[0], low]


def test_a_long_prompt_does_not_pad_the_short_ones_beside_it(wide, peaks):
    with Rig(wide, prompt_cache_bytes=0) as rig:
        before_bytes = mx.get_active_memory()
        with rig.paused():
            answers = [rig.ask(prompt(3, seed), 12) for seed in range(3)] + [rig.ask(prompt(700), 4)]
        assert all(answer.tokens for answer in answers)
        assert max(peaks[1:]) - before_bytes < 4 * 700 * 64 * 1024


@pytest.mark.parametrize("kind", ["chat", "vlm"])
@pytest.mark.parametrize("shape", ["plain", "sliding", "recurrent"])
def test_a_worker_that_never_rests_frees_each_requests_state_without_pythons_collector(
    checkpoint, seeing, monkeypatch, kind, shape
):
    def after_a_burst(seed):
        with rig.paused():
            answers = [rig.ask(prompt(300) + prompt(20, 3 * seed + each)) for each in (1, 2, 3)]
        assert all(answer.tokens for answer in answers)
        rig.save()
        return mx.get_active_memory()

    with Rig(checkpoint(shape), kind) as rig:
        after_a_burst(0), gc.collect()
        monkeypatch.setattr(gc, "collect", lambda: 0)
        gc.disable()
        try:
            first_bytes, *_, last_bytes = [after_a_burst(seed) for seed in range(1, 5)]
        finally:
            gc.enable()
    assert last_bytes <= first_bytes + 50_000  # one request's state is 650,000
