"""Vision models answer as in mlx-vlm's own loop: in steps, in batches, from a cache and from a saved prompt.

This is the contract for the private helpers that `engine/vlm` uses. The architectures differ in how an image enters:
with positions of its own, at several depths, beside recurrent layers, attending in both directions, or through an
encoder.
"""

from importlib import import_module

import mlx.core as mx
import pytest

from tests.workers.engine import tiny
from tests.workers.engine.rig import Rig, prompt
from tests.workers.engine.seeing import AUDIO, GEMMA_4, QWEN_3_5, TEXT, scored, shown, upstream
from workers.text.engine.interface import Media, Prompt, Sampler, Token

pytestmark = pytest.mark.slow

RESUMING = ("qwen2_vl", "qwen3_vl", "qwen3_5", "qwen3_omni_moe", "gemma3", "gemma4", "glm4v")
OTHERS = ("cohere_compass", "paligemma", "mllama", "florence2")


@pytest.mark.parametrize("name", RESUMING + OTHERS)
def test_prompts_with_and_without_images_are_answered_together_as_each_is_alone(name, seeing):
    prompts = [
        shown(name, prompt(3), 1, prompt(20, 1)),
        shown(name, prompt(3), 2, prompt(20, 1)),
        shown(name, prompt(2, 2)),
        shown(name, prompt(2, 3), 3, prompt(5, 3)) if name in OTHERS else shown(name, 3, prompt(2), 4, prompt(5, 3)),
    ]
    with Rig(seeing(name), "vlm", prefill_step_size=7) as rig:
        with rig.paused():
            answers = [rig.ask(each, 12, alternatives=0) for each in prompts]
        assert list(map(scored, answers)) == [upstream(seeing(name), each, 12) for each in prompts]
        assert scored(answers[0]) != scored(answers[1])


@pytest.mark.parametrize("name", OTHERS)
def test_a_model_that_cannot_go_on_from_a_cache_reads_the_conversation_again(name, seeing):
    with Rig(seeing(name), "vlm") as rig:
        for given in (
            shown(name, prompt(9)),
            shown(name, prompt(9), 1, prompt(3)),
            shown(name, prompt(9), 1, prompt(6)),
        ):
            answer = rig.ask(given, 3, alternatives=0)
            assert scored(answer) == upstream(seeing(name), given, 3)


@pytest.mark.parametrize("name", RESUMING)
def test_a_saved_conversation_serves_the_same_images_and_no_others(name, seeing, tmp_path):
    opening = [prompt(3), 1, prompt(30, 1)]
    with Rig(seeing(name), "vlm", tmp_path / "model") as rig:
        said = rig.ask(shown(name, *opening)).tokens
        rig.save()
    read = len(shown(name, *opening).tokens) + len(said) - 1
    with Rig(seeing(name), "vlm", tmp_path / "model") as rig:
        encoded, embed = [], rig.engine._backend._with_media
        rig.engine._backend._with_media = lambda *given: encoded.append(1) or embed(*given)
        for parts, cached, encodings in [
            ([*opening, said, prompt(5, 2)], {read}, 0),
            ([*opening, said, prompt(5, 3), 2, prompt(2)], {read, read + 1}, None),
            ([prompt(3), 2, prompt(30, 1), said, prompt(5, 2)], {0, 4}, None),
            ([shown(name, *opening).tokens[:5], prompt(3, 4)], {0, 4}, None),
        ]:
            answer = rig.ask(shown(name, *parts), alternatives=0)
            assert scored(answer) == upstream(seeing(name), shown(name, *parts))
            assert answer.last.cached_tokens in cached
            assert encodings in (None, len(encoded))


@pytest.mark.parametrize("name", RESUMING + OTHERS)
def test_an_answer_that_was_set_aside_goes_on_where_it_was(name, seeing):
    with Rig(seeing(name), "vlm", prompt_cache_bytes=0) as rig:

        def interrupt(answer):
            if len(answer.so_far) in (1, 5) and isinstance(answer.events[-1], Token):
                rig.host.post(lambda: rig.engine._runner.release((answer.running,)))

        prompts = [shown(name, prompt(3), 1, prompt(5, 1)), shown(name, prompt(9))]
        # Without an image, mlx-vlm's own answer for this family depends on where the steps fall.
        for given in prompts[: 1 if name == "mllama" else 2]:
            assert scored(rig.ask(given, 9, interrupt, alternatives=0)) == upstream(seeing(name), given, 9)


@pytest.mark.parametrize(
    ("name", "shape", "frames"), [("gemma4", (1, 16, 128), 16), ("qwen3_omni_moe", (1, 128, 32), 32)], ids=str
)
def test_a_conversation_with_audio_goes_on_from_its_cache_and_other_audio_does_not(name, shape, frames, seeing):
    def heard(seed, rest):
        features = mx.random.normal(shape, key=mx.random.key(seed))
        inputs = {"input_features": features, "input_features_mask": mx.ones((1, frames), mx.bool_)}
        mx.eval(inputs)
        return Prompt([*prompt(5), *[AUDIO] * 4, *rest], Media(inputs, (f"audio {seed}",)))

    with Rig(seeing(name), "vlm", prefill_step_size=7) as rig:
        for given, cached in [(heard(1, [1, 2]), {0}), (heard(1, [1, 2, 3, 4]), {10, 11}), (heard(2, [1, 2]), {0, 5})]:
            answer = rig.ask(given, 3, alternatives=0)
            assert scored(answer) == upstream(seeing(name), given, 3)
            assert answer.last.cached_tokens in cached


DFLASH = TEXT | {"model_type": "qwen3", "num_hidden_layers": 1, "block_size": 4, "num_target_layers": 2}
DFLASH |= {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0]}, "architectures": ["DFlashDraftModel"]}
ASSISTANT = {"backbone_hidden_size": 128, "text_config": GEMMA_4 | {"hidden_size_per_layer_input": 0}}


@pytest.mark.parametrize(
    ("name", "drafter", "config"),
    [
        ("qwen3_5", "qwen3_dflash", DFLASH),
        ("qwen3_5", "qwen3_5_mtp", {"text_config": QWEN_3_5}),
        ("gemma4", "gemma4_assistant", ASSISTANT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_draft_model_changes_no_token(name, drafter, config, seeing, tmp_path):
    module, config = import_module(f"mlx_vlm.speculative.drafters.{drafter}"), {"model_type": drafter} | config
    tiny.write(tmp_path, config, module.Model(module.ModelConfig.from_dict(config)))
    first, other = shown(name, prompt(20)), shown(name, prompt(3), 1, prompt(5, 1))
    with Rig(seeing(name), "vlm", draft_model=str(tmp_path), prefill_step_size=7) as rig:
        helped, speculate = [], rig.engine._backend.speculate
        rig.engine._backend.speculate = lambda job: helped.append(speculate(job)) or helped[-1]
        with rig.paused():
            answers = [rig.ask(first), rig.ask(other)]
        expected = [[token for token, _ in upstream(seeing(name), each)] for each in (first, other)]
        assert [answer.tokens for answer in answers] == expected
        assert set(helped) == {True, False}
        for given, tokens in zip((first, other), expected, strict=True):
            helped.clear()
            again = rig.ask(given)
            assert (again.tokens, set(helped)) == (tokens, {True})
            assert again.last.cached_tokens == len(given.tokens) - 1
        assert len(rig.ask(first, sampler=Sampler(temperature=1.0)).tokens) == 8
