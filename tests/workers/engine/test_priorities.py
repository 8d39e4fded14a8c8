from tests.workers.engine.rig import Rig, prompt
from workers.text.engine import planner
from workers.text.engine.interface import Admitted, Token


def order_of(rig, kind):
    return list(dict.fromkeys(answer for answer, event in rig.log if isinstance(event, kind)))


def test_higher_work_goes_first_into_the_batch(checkpoint):
    with Rig(checkpoint(), decode_concurrency=1) as rig:
        with rig.paused():
            low, first, second, high = (
                rig.ask(prompt(5), priority=each) for each in ("low", "normal", "normal", "high")
            )
        assert low.tokens
        assert order_of(rig, Admitted) == [high, first, second, low]


def read_beside_higher_work(rig):
    """Starts a high request in the middle of a long, low prompt. Returns both, and the steps that each prompt took."""
    backend, steps, high = rig.engine._backend, [], []
    read = backend.read

    def watched(jobs, stops):
        steps.append((jobs[0].order.priority, bool(high and len(high[0].so_far) < 30)))
        if len(steps) == 3:
            high.append(rig.ask(prompt(40, 1), 30, priority="high"))
        return read(jobs, stops)

    backend.read = watched
    low = rig.ask(prompt(200), 2, priority="low")
    assert low.tokens
    return low, high[0], steps


def test_a_lower_prompt_is_not_read_until_higher_work_has_ended(checkpoint, reference):
    with Rig(checkpoint(), prefill_step_size=16, prompt_concurrency=1) as rig:
        low, high, steps = read_beside_higher_work(rig)
        assert ("low", True) not in steps
        assert order_of(rig, Token) == [high, low]
        assert low.tokens == reference(checkpoint(), prompt(200), 2)


def test_lower_work_that_has_waited_long_enough_goes_on(checkpoint, monkeypatch):
    monkeypatch.setattr(planner, "AGING_SECONDS", 1e-9)
    with Rig(checkpoint(), prefill_step_size=16) as rig:
        assert ("low", True) in read_beside_higher_work(rig)[2]
    with Rig(checkpoint(), decode_concurrency=1) as rig:
        with rig.paused():
            low, high = rig.ask(prompt(5), priority="low"), rig.ask(prompt(5), priority="high")
        assert high.tokens
        assert order_of(rig, Admitted) == [low, high]
