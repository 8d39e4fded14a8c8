"""What the prompt cache keeps, writes and gives up, and whose turn it is, on the pretend model."""

import math
import random

import pytest

from tests.workers.engine.pretend import CHECKPOINT_INTERVAL, TOKEN_BYTES, WEIGHTS_BYTES, Worker, cold_answer
from workers.text.engine import planner
from workers.text.engine.cache.tree import MOST_UNPROVEN_PROMPTS

both = pytest.mark.parametrize("is_recurrent", [False, True], ids=["dense", "recurrent"])
OPENING = [101, 102]


def text(length, seed):
    return random.Random(seed).choices(range(100), k=length)


class Chat:
    def __init__(self, worker, system, **fields):
        self.worker, self.tokens, self.marks, self.fields = worker, list(system), [len(system)], fields

    def say(self, tokens, is_user=True):
        """Returns how many tokens of the conversation before it were read again."""
        before = len(self.tokens)
        self.tokens += tokens
        self.marks += [len(self.tokens)] * is_user
        job = self.worker.ask(self.tokens + OPENING, 8, [*self.marks, len(self.tokens) + 1], **self.fields)
        self.tokens = list(job.tokens)
        return before - job.cached_tokens


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.prompt"))


@both
@pytest.mark.parametrize("swaps", [False, True])
def test_a_users_turn_after_many_tool_calls_goes_on_from_the_message_before_them(is_recurrent, swaps, tmp_path):
    worker = Worker(is_recurrent, tmp_path / "model")
    chat = Chat(worker, text(2000, 0))
    chat.say(text(50, 1))
    for call in range(8):
        assert chat.say(text(100, 10 + call), is_user=False) == 1
        if swaps:
            worker.swap()
    chat.tokens[2053] += 1  # the template leaves out the reasoning of turns that are over
    assert len(chat.tokens) - chat.say(text(20, 2)) == (2050 if is_recurrent else pytest.approx(2053, abs=3))


def test_an_edit_inside_a_long_message_goes_back_to_the_checkpoint_before_it():
    worker, tokens = Worker(is_recurrent=True), text(3000, 0)
    worker.ask(tokens)
    assert worker.ask(tokens[:2900] + text(50, 1)).cached_tokens == 2900 // CHECKPOINT_INTERVAL * CHECKPOINT_INTERVAL


@both
@pytest.mark.parametrize(("count", "length"), [(2, 1500), (12, 300)])
def test_conversations_that_do_not_fit_together_take_turns_through_the_store(is_recurrent, count, length, tmp_path):
    worker = Worker(is_recurrent, tmp_path / "model", most_tokens=2200)
    chats = [Chat(worker, text(length, seed)) for seed in range(count)]
    again = [[chat.say(text(30, turn)) for chat in chats] for turn in range(4)]
    assert max(map(max, again[1:])) <= 16
    assert max(worker.writes.values()) == 1


@both
def test_ten_swaps_write_one_copy_of_a_conversation(is_recurrent, tmp_path):
    worker = Worker(is_recurrent, tmp_path / "model")
    chat = Chat(worker, text(2000, 0))
    for turn in range(10):
        chat.say(text(100, turn))
        worker.swap()
    assert max(worker.writes.values()) == 1
    assert stored_bytes(tmp_path / "model") < 1.1 * len(chat.tokens) * TOKEN_BYTES


@both
def test_a_system_prompt_that_ten_chats_share_is_held_and_stored_once(is_recurrent, tmp_path):
    worker = Worker(is_recurrent, tmp_path / "model")
    assert [Chat(worker, text(2000, 0)).say([seed] * 20) for seed in range(10)] == [2000] + [0] * 9
    assert worker.cache.size_bytes < 2500 * TOKEN_BYTES
    worker.swap()
    assert stored_bytes(tmp_path / "model") < 2500 * TOKEN_BYTES


@both
def test_short_side_requests_do_not_push_a_long_conversation_out(is_recurrent):
    worker = Worker(is_recurrent, most_tokens=4000)
    chat = Chat(worker, text(3000, 0))
    chat.say(text(20, 1))
    for seed in range(30):
        worker.ask(text(100, 100 + seed))
    assert any(isinstance(step, planner.Shed) for step in worker.steps)
    assert chat.say(text(20, 2)) == 1


@both
def test_a_flood_of_prompts_that_never_come_again_stops_being_written(is_recurrent, tmp_path):
    worker = Worker(is_recurrent, tmp_path / "model", most_tokens=1000)
    for seed in range(300):
        worker.ask(text(200, seed), 1)
    assert stored_bytes(tmp_path / "model") < (MOST_UNPROVEN_PROMPTS + 1) * 210 * TOKEN_BYTES


@both
def test_an_eviction_has_only_the_latest_turns_left_to_save(is_recurrent, tmp_path):
    worker = Worker(is_recurrent, tmp_path / "model")
    chat = Chat(worker, text(8000, 0))
    for turn in range(3):
        chat.say(text(100, turn))
        while worker.cache.has_unwritten:
            worker.cache.write_ahead()
    assert 0 < worker.cache.save(math.inf).tokens < 130


@both
def test_a_key_gets_nothing_of_anothers_prompt_from_memory_disk_or_a_running_job(is_recurrent, tmp_path):
    worker, tokens = Worker(is_recurrent, tmp_path / "model"), text(600, 0)
    jobs = [worker.submit(tokens, key=key) for key in ("a", "b", "a")]
    worker.finish()
    assert [job.cached_tokens for job in jobs] == [0, 0, 599]
    assert worker.ask(tokens, key="").cached_tokens == 0
    worker.swap()
    assert [worker.ask(tokens, key=key).cached_tokens for key in ("c", "b")] == [0, 599]


def test_a_prompt_is_read_in_smaller_steps_before_a_cache_is_dropped_or_room_is_asked_for():
    worker = Worker(most_tokens=10**6, step_tokens=2048)
    worker.ask(kept := text(1000, 0))
    worker.charge_bytes, worker.steps = worker.held_bytes + 3400 * TOKEN_BYTES, []
    job = worker.submit(text(3000, 1))
    while not worker.is_idle:
        want = worker.plan().want
        assert want is None or (want.waiting, want.least_bytes <= worker.charge_bytes - worker.held_bytes) == (0, True)
        worker.step()
    assert worker.answer(job) == cold_answer(job.order)
    assert next(step for step in worker.steps if isinstance(step, planner.Read)).stops == (256,)
    assert worker.ask(kept).cached_tokens == 999


def test_a_lower_prompt_that_has_waited_out_its_priority_keeps_a_fair_share_of_the_steps():
    worker = Worker(step_tokens=16)
    running, low = worker.submit(text(5, 0), 10**5), worker.submit(text(1600, 1), priority="low")
    while not low.is_over:
        worker.step()
    assert not running.is_over
    assert planner.AGING_SECONDS < worker.now < planner.AGING_SECONDS + 4


hidden = pytest.mark.parametrize("hidden_tokens", [0, 40, 150])


@both
@hidden
def test_an_answer_makes_way_for_another_model_with_all_its_memory_and_then_goes_on(
    is_recurrent, hidden_tokens, tmp_path
):
    worker = Worker(is_recurrent, tmp_path / "model")
    worker.charge_bytes, worker.hidden_bytes = WEIGHTS_BYTES + 600 * TOKEN_BYTES, hidden_tokens * TOKEN_BYTES
    job = worker.submit(text(100, 0), 700)
    while not isinstance(worker.step(), planner.Wait):
        pass
    worker.make_way_since = worker.now
    while worker.held_bytes:
        step = worker.step()
        assert not isinstance(step, planner.Start)
        if isinstance(step, planner.Wait):
            worker.charge_bytes = worker.held_bytes
    assert 400 - hidden_tokens < job.generated_tokens < 700 and not job.is_over
    worker.make_way_since, worker.charge_bytes, worker.steps = math.inf, worker.most_bytes, []
    worker.finish()
    assert worker.answer(job) == cold_answer(job.order)
    assert next(step for step in worker.steps if isinstance(step, planner.Start)).match.tokens > 500 - hidden_tokens


@both
@hidden
def test_an_answer_that_was_set_aside_for_another_waits_for_more_room_than_it_had(
    is_recurrent, hidden_tokens, tmp_path
):
    worker = Worker(is_recurrent, tmp_path / "model", most_tokens=1500)
    worker.hidden_bytes = hidden_tokens * TOKEN_BYTES
    jobs = [worker.submit(text(100, seed), 900) for seed in range(2)]
    worker.finish()
    assert [worker.answer(job) for job in jobs] == [cold_answer(job.order) for job in jobs]
    assert sum(isinstance(step, planner.Start) for step in worker.steps) == 3
