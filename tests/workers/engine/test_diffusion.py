"""Diffusion language models answer as through the function that mlx-vlm's own server calls."""

import mlx.core as mx
import pytest

from tests.support.router import wait_for
from tests.workers.engine.rig import Rig, prompt
from tests.workers.engine.seeing import loaded, shown
from workers.text.engine.interface import Admitted, Ended, Sampler

pytestmark = pytest.mark.slow

SEEDED = Sampler(seed=5)


def upstream_text(folder, tokenizer, given, count, temperature, denoising):
    from mlx_vlm.generate.diffusion import stream_diffusion_generate_from_kwargs

    inputs = given.media.inputs if given.media else {}
    results = stream_diffusion_generate_from_kwargs(
        *(loaded(folder), tokenizer, tokenizer, mx.array([given.tokens])),
        *(inputs.get("pixel_values"), inputs.get("attention_mask"), ()),
        {"max_tokens": count, "temperature": temperature, "seed": 5, **denoising},
    )
    return "".join(result.text for result in results)


@pytest.mark.parametrize(("name", "images"), [("llada2_moe", []), ("diffusion_gemma", [1])])
def test_answers_are_made_one_at_a_time_and_are_upstreams(name, images, seeing):
    asked = [
        (shown(name, prompt(25)), 12, 0.0, {}),
        (shown(name, prompt(3), *images, prompt(23, 1)), 10, 0.7, {"block_length": 4, "max_denoising_steps": 4}),
    ]
    with Rig(seeing(name), "vlm") as rig:
        with rig.paused():
            answers = [
                rig.ask(given, count, sampler=Sampler(heat, seed=5), denoising=own) for given, count, heat, own in asked
            ]
        assert [len(answer.tokens) for answer in answers] == [12, 10]
        stages = [event for _, event in rig.log if isinstance(event, Admitted | Ended)]
        assert stages == [Admitted(), Ended("length", 0)] * 2
    tokenizer = rig.engine.tokenizer
    texts = [upstream_text(seeing(name), tokenizer, *each) for each in asked]
    assert [tokenizer.decode(answer.tokens) for answer in answers] == texts


@pytest.mark.parametrize("name", ["llada2_moe", "diffusion_gemma"])
def test_an_answer_ends_at_an_end_token_or_when_its_client_leaves(name, seeing):
    with Rig(seeing(name), "vlm", context_length=2000) as rig:
        with rig.paused():
            left = rig.ask(prompt(30), None, lambda answer: answer.so_far and answer.running.cancel(), sampler=SEEDED)
        wait_for(lambda: left.running.is_over)
        assert left.running.generated_tokens <= 8
        stopped = rig.ask(prompt(30), None, end_tokens=frozenset(left.so_far[:1]), sampler=SEEDED)
        assert stopped.last == Ended("stop", 0, left.so_far[0])


def test_what_needs_each_tokens_logits_is_refused(seeing):
    with Rig(seeing("llada2_moe"), "vlm") as rig:
        for fields in ({"alternatives": 0}, {"sampler": Sampler(presence_penalty=1)}):
            assert rig.ask(prompt(3), **fields).last.error.code == "unsupported_parameter"
        assert rig.ask(prompt(31), 1, sampler=Sampler(repetition_penalty=1)).tokens
