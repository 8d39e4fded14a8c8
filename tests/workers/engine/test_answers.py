"""The engine's own loop gives what mlx-lm's gives, on both backends and for every sort of cache."""

import pytest

from tests.support.router import wait_for
from tests.workers.engine.rig import Rig, prompt
from tests.workers.engine.tiny import SHAPES
from workers.text.engine.interface import Admitted, Ended, Prompt, Token

KINDS = ("chat", "vlm")
everywhere = pytest.mark.parametrize(("kind", "shape"), [(kind, shape) for kind in KINDS for shape in SHAPES])


@everywhere
def test_answers_that_come_and_go_in_a_batch_are_those_that_each_would_get_alone(kind, shape, checkpoint, reference):
    asked = [
        (prompt(length, length), count) for length, count in [(1, 9), (2, 3), (9, 40), (10, 12), (11, 1), (70, 30)]
    ]
    with Rig(checkpoint(shape), kind, prefill_step_size=16, prompt_concurrency=4) as rig:
        with rig.paused():
            answers = [rig.ask(*each) for each in asked]
        assert [answer.tokens for answer in answers] == [reference(checkpoint(shape), *each) for each in asked]
        order = [answer for answer, event in rig.log if isinstance(event, Token)]
        assert order.index(answers[5]) < len(order) - order[::-1].index(answers[2]), "they ran one after another"


MAMBA = {"state_size": 8, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True, "time_step_rank": 8}
BIGCODE = {"n_embd": 32, "n_layer": 1, "n_inner": 32, "n_head": 2, "n_positions": 64, "layer_norm_epsilon": 1e-5}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "sizes"), [("mamba", MAMBA), ("gpt_bigcode", BIGCODE)])
def test_a_model_that_mishandles_padding_gets_none(family, sizes, checkpoint, reference):
    folder, prompts = checkpoint(model_type=family, **sizes, num_key_value_heads=None), [prompt(5), prompt(9, 1)]
    with Rig(folder) as rig:
        with rig.paused():
            answers = [rig.ask(each) for each in prompts]
        assert [answer.tokens for answer in answers] == [reference(folder, each) for each in prompts]


@everywhere
def test_a_later_turn_reads_only_what_is_new(kind, shape, checkpoint, reference):
    first = prompt(50)
    with Rig(checkpoint(shape), kind, prefill_step_size=16) as rig:
        with rig.paused():
            answer, _ = rig.ask(Prompt(first, checkpoints=[30])), rig.ask(prompt(20, 1), 20)
        for tokens, cached in [
            (first + answer.tokens + prompt(9, 2), 57),
            (first[:30] + prompt(9, 3), 30),
            (first, 49),
            (prompt(9, 4), 0),
        ]:
            later = rig.ask(tokens)
            assert later.tokens == reference(checkpoint(shape), tokens)
            assert later.last.cached_tokens in (cached, cached + (cached == 57))


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_ends_at_an_end_token_or_a_full_context_and_is_counted(kind, checkpoint, reference):
    expected = reference(checkpoint(), prompt(10), 6)
    with Rig(checkpoint(), kind, context_length=16) as rig:
        stopped = rig.ask(prompt(10), None, end_tokens=frozenset(expected[2:3]))
        assert stopped.last == Ended("stop", 0, expected[2])
        assert stopped.events[:-1] == [Admitted(), Token(expected[0]), Token(expected[1])]
        full = rig.ask(prompt(10), None)
        assert (full.tokens, full.last) == (expected, Ended("length", 9))
        assert rig.ask(prompt(16)).last.error.code == "context_length_exceeded"
        assert "ids are below 128" in str(rig.ask([5, 128]).last.error)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cancelled_answer_stops_and_leaves_its_cache(kind, checkpoint, reference):
    with Rig(checkpoint(), kind) as rig:
        endless = rig.ask(prompt(30), None)
        wait_for(lambda: len(endless.so_far) > 3)
        endless.running.cancel()
        wait_for(lambda: endless.running.is_over)
        tokens = prompt(30) + endless.so_far[:3] + [7, 7]
        later = rig.ask(tokens)
        assert (later.tokens, later.last.cached_tokens) == (reference(checkpoint(), tokens), 33)
        assert len(endless.so_far) == endless.running.generated_tokens


@everywhere
def test_a_prompt_that_several_share_is_read_once(kind, shape, checkpoint, reference):
    with Rig(checkpoint(shape), kind) as rig:
        with rig.paused():
            answers = [rig.ask(prompt(100)) for _ in range(3)]
        assert [answer.tokens for answer in answers] == [reference(checkpoint(shape), prompt(100))] * 3
        assert [answer.last.cached_tokens for answer in answers] == [0, 99, 99]


@pytest.mark.parametrize("shape", ["plain", "sliding"])
@pytest.mark.parametrize("draft_seed", [0, 1], ids=["right", "wrong"])
def test_a_draft_model_changes_no_token(shape, draft_seed, checkpoint, reference):
    with Rig(checkpoint(shape), draft_model=str(checkpoint(shape, seed=draft_seed))) as rig:
        steps = []
        speculate = rig.engine._backend.speculate
        rig.engine._backend.speculate = lambda job: steps.append(speculate(job)) or steps[-1]
        first = rig.ask(prompt(5), 16).tokens
        assert first == reference(checkpoint(shape), prompt(5), 16)
        assert steps.count(True) == 4 if draft_seed == 0 else steps.count(True) > 12
        tokens = prompt(5) + first + [9]
        later = rig.ask(tokens, 20)
        assert (later.tokens, later.last.cached_tokens) == (reference(checkpoint(shape), tokens, 20), 20)


@pytest.mark.parametrize("width", [64, 4096])
def test_a_draft_model_may_have_a_vocabulary_of_another_width(width, checkpoint, reference):
    with Rig(checkpoint(), draft_model=str(checkpoint(vocab_size=width))) as rig:
        assert rig.ask(prompt(9)).tokens == reference(checkpoint(), prompt(9))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_is_quantized_once_it_is_long_enough(kind, checkpoint, reference):
    settings = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 20}
    with Rig(checkpoint(), kind, **settings) as rig:
        with rig.paused():
            answers = [rig.ask(prompt(length), 30) for length in (10, 14)]
        for answer, length in zip(answers, (10, 14), strict=True):
            assert answer.tokens == reference(checkpoint(), prompt(length), 30, **settings)
            assert answer.tokens != reference(checkpoint(), prompt(length), 30)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("start", [0, 45, 100])
def test_a_quantized_cache_changes_no_answer(kind, start, checkpoint):
    settings = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": start, "prefill_step_size": 32}
    turns = [prompt(30), prompt(70), prompt(130), prompt(40) + prompt(9, 1), prompt(110) + prompt(9, 2)]
    with Rig(checkpoint(), kind, prompt_cache_bytes=0, **settings) as rig:
        cold = [rig.ask(tokens, 12).tokens for tokens in turns]
    with Rig(checkpoint(), kind, **settings) as rig:
        warm = [(answer.tokens, answer.last.cached_tokens) for answer in map(rig.ask, turns, [12] * 5)]
    assert [tokens for tokens, _ in warm] == cold
    assert [cached for _, cached in warm] == pytest.approx([0, 30, 70, 40, 110], abs=1)


@pytest.mark.parametrize("kind", KINDS)
def test_each_key_has_a_cache_of_its_own(kind, checkpoint):
    with Rig(checkpoint(), kind) as rig:
        assert [rig.ask(prompt(40), key=key).last.cached_tokens for key in ("a", "b", "", "a")] == [0, 0, 0, 39]


@pytest.mark.parametrize("kind", KINDS)
def test_no_more_run_at_once_than_decode_concurrency(kind, checkpoint):
    with Rig(checkpoint(), kind, decode_concurrency=2) as rig:
        with rig.paused():
            answers = [rig.ask(prompt(5, seed)) for seed in range(5)]
        assert all(answer.tokens for answer in answers)
        steps = [isinstance(event, Admitted) - isinstance(event, Ended) for _, event in rig.log]
        assert max(sum(steps[:end]) for end in range(len(steps))) == 2
