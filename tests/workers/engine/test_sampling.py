"""Samplers and guides act on their own answer alone."""

import math
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from tests.workers.engine.rig import Rig, prompt
from tests.workers.engine.tiny import VOCABULARY
from workers.runtime.errors import WorkerError
from workers.text.engine.interface import Ended, Order, Prompt, Sampler, Scored, Token
from workers.text.engine.sampling import Chooser

CHANCES = [0.4, 0.3, 0.15, 0.1, 0.04, 0.01]


@pytest.fixture(scope="module", params=["chat", "vlm"])
def rig(request, checkpoint):
    with Rig(checkpoint(), request.param) as rig:
        yield rig


class Cycle:
    """Allows one token at a time, and after `broken_after` of them does what `fault` says."""

    def __init__(self, tokens, broken_after=math.inf, fault=None):
        self.tokens, self.seen, self.broken_after, self.fault = tokens, [], broken_after, fault

    def allowed(self):
        allowed = np.zeros(VOCABULARY, bool)
        if len(self.seen) < self.broken_after:
            allowed[self.tokens[len(self.seen) % len(self.tokens)]] = True
        elif self.fault == "mask":
            raise WorkerError("the mask failed")
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def advance(self, token):
        self.seen.append(token)
        if self.fault == "advance" and len(self.seen) >= self.broken_after:
            raise WorkerError("the advance failed")


def draws(count=400, recent=(5,), **settings):
    chooser = Chooser(Order(Prompt([0]), sampler=Sampler(**{"temperature": 1.0, "seed": 1, **settings})), [])
    return Counter(chooser.pick(mx.log(mx.array(CHANCES)) + 3, [0, *recent]).token.item() for _ in range(count))


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ({"top_p": 0.8}, {0, 1, 2}),
        ({"top_p": 1e-9}, {0}),
        ({"temperature": 1e-30}, {0}),
        ({"top_k": 2}, {0, 1}),
        ({"top_k": 3, "top_p": 0.75}, {0, 1, 2}),
        ({"top_k": 3, "top_p": 0.6}, {0, 1}),
        ({"min_p": 0.2}, {0, 1, 2, 3}),
        ({"min_p": 1.0}, {0}),
        ({"typical_p": 0.2}, {1}),
        ({"top_n_sigma": 1.0}, {0, 1, 2}),
        ({"p_less": True}, {0, 1}),
        ({"xtc_probability": 1.0, "xtc_threshold": 0.2, "top_k": 2}, {1, 2}),
        ({"logit_bias": {4: 100.0}}, {4}),
        ({"temperature": 0, "presence_penalty": 1.0, "recent": [0, 5]}, {1}),
        ({"temperature": 0, "presence_penalty": 1.0, "recent": [0, 5], "presence_context_size": 1}, {0}),
        ({"temperature": 0, "presence_penalty": 1.0, "recent": [0] + [5] * 100}, {1}),
        ({"temperature": 0, "presence_penalty": 1.0, "recent": []}, {0}),
        ({"temperature": 0, "frequency_penalty": 0.2, "recent": [0, 0] + [5] * 100}, {1}),
        ({"temperature": 0, "repetition_penalty": 2.0, "recent": [0, 1]}, {2}),
    ],
    ids=lambda value: str(value)[:80],
)
def test_each_setting_leaves_the_tokens_that_it_should(settings, left):
    assert set(draws(100, **settings)) == left


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_tokens_are_drawn_by_their_tempered_chances(temperature):
    weights = [chance ** (1 / temperature) for chance in CHANCES]
    found = draws(1000, temperature=temperature, top_k=10**6)
    assert [found[token] / 1000 for token in range(6)] == pytest.approx([w / sum(weights) for w in weights], abs=0.04)


def test_a_seed_repeats_its_answer_whatever_else_runs(rig):
    def ask(seed):
        return rig.ask(prompt(10), 20, sampler=Sampler(temperature=1.0, seed=seed))

    alone = ask(7).tokens
    with rig.paused():
        answers = [ask(None), ask(7), ask(-7), ask(None)]
    assert answers[1].tokens == alone
    assert len({tuple(answer.tokens) for answer in answers}) == 4


@pytest.mark.parametrize("fault", ["mask", "advance", "nothing allowed"])
def test_a_guide_binds_and_fails_only_its_own_row(rig, fault, checkpoint, reference):
    with rig.paused():
        guided = rig.ask(prompt(10), 9, guide=Cycle([3, 4, 5]), sampler=Sampler(temperature=1.0, top_p=0.5))
        broken = rig.ask(prompt(10, 1), 9, guide=Cycle([6], 2, fault))
        free = rig.ask(prompt(10, 2), 9)
    assert guided.tokens == [3, 4, 5] * 3
    assert free.tokens == reference(checkpoint(), prompt(10, 2), 9)
    assert isinstance(broken.last.error, WorkerError)
    assert broken.so_far == [6, 6]


def test_logprobs_are_the_models_own_and_leave_out_what_a_guide_forbids(rig, checkpoint):
    from mlx_lm.utils import load_model

    logits = load_model(checkpoint())[0](mx.array([prompt(10)]))[0, -1]
    expected = sorted(enumerate((logits - mx.logsumexp(logits)).tolist()), key=lambda pair: -pair[1])[:3]
    free, guided = rig.ask(prompt(10), 1, alternatives=3), rig.ask(prompt(10), 1, alternatives=3, guide=Cycle([9]))
    assert (free.tokens, guided.tokens) == ([expected[0][0]], [9])
    token, forced = (next(each for each in answer.events if isinstance(each, Token)) for answer in (free, guided))
    assert token.logprob == pytest.approx(expected[0][1], abs=1e-4)
    assert np.array(token.alternatives) == pytest.approx(np.array(expected), abs=1e-4)
    assert forced.alternatives == ((9, 0.0),)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_prompt_is_scored_whole_even_if_it_is_cached(rig, max_tokens, checkpoint, reference):
    from mlx_lm.utils import load_model

    tokens = prompt(300, 7)
    logits = load_model(checkpoint())[0](mx.array([tokens]))[0]
    logprobs = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))[:-1]
    assert rig.ask(tokens, 1).tokens
    answer = rig.ask(tokens, max_tokens, alternatives=1, scores_prompt=True)
    assert (answer.tokens, answer.last) == (reference(checkpoint(), tokens, 2)[:max_tokens], Ended("length", 0))
    scored = [token for event in answer.events if isinstance(event, Scored) for token in event.tokens]
    assert [token.id for token in scored] == tokens[1:]
    assert [token.logprob for token in scored] == pytest.approx(logprobs[range(299), tokens[1:]], abs=1e-3)
    assert [token.alternatives[0][0] for token in scored] == logprobs.argmax(axis=1).tolist()


def test_a_paused_answer_takes_no_steps_while_those_beside_it_finish(rig, checkpoint, reference):
    def pause(answer):
        if len(answer.so_far) == 3:
            answer.running.pause(True)

    with rig.paused():
        slow, other = rig.ask(prompt(10, 8), 30, pause), rig.ask(prompt(10, 9), 30)
    assert other.tokens == reference(checkpoint(), prompt(10, 9), 30)
    assert len(slow.so_far) <= 4
    slow.running.pause(False)
    assert slow.tokens == reference(checkpoint(), prompt(10, 8), 30)


def test_a_bias_outside_the_vocabulary_is_refused(rig):
    assert "below 128" in str(rig.ask(prompt(3), sampler=Sampler(logit_bias={128: 1.0})).last.error)


def test_a_step_that_fails_leaves_the_engine_serving(rig, monkeypatch, checkpoint, reference):
    with monkeypatch.context() as patch:
        patch.setattr(rig.engine._backend, "read", lambda *_: 1 / 0)
        assert rig.ask(prompt(40, 5)).last.error.status == 500
    assert rig.ask(prompt(40, 5)).tokens == reference(checkpoint(), prompt(40, 5))
