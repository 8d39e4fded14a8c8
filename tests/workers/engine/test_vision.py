"""Vision models answer as in mlx-vlm's own loop: in steps, in batches, from a cache and from a saved prompt.

This is the contract for the private helpers that `engine/vlm.py` uses. The architectures differ in how an image enters:
with positions of its own, at several depths, beside recurrent layers, or attending in both directions.
"""

import copy
from functools import cache

import mlx.core as mx
import pytest

from tests.workers.engine import tiny
from tests.workers.engine.rig import Rig, prompt
from workers.text.engine.interface import Media, Prompt, Sampler

pytestmark = pytest.mark.slow

START, IMAGE, VIDEO, END = 124, 125, 126, 127
TEXT = tiny.COMMON | {"num_hidden_layers": 2}
IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
SEEING = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
SEEING_3 = SEEING | {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 128, "num_position_embeddings": 16}
QWEN_3_5 = TEXT | {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "type": "default",
        "mrope_section": [4, 2, 2],
        "rope_theta": 100,
        "partial_rotary_factor": 0.25,
    },
}
MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}}
SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "qwen2_vl": TEXT | IDS | MROPE | {"vision_config": SEEING | {"embed_dim": 32, "hidden_size": 128}},
    "qwen3_vl": IDS
    | {
        "text_config": TEXT | MROPE | {"model_type": "qwen3_vl_text"},
        "vision_config": SEEING_3 | {"model_type": "qwen3_vl", "deepstack_visual_indexes": [0]},
    },
    "qwen3_5": IDS | {"text_config": QWEN_3_5, "vision_config": SEEING_3 | {"deepstack_visual_indexes": []}},
    "gemma3": {
        "image_token_index": IMAGE,
        "hidden_size": 128,
        "text_config": TEXT
        | {"model_type": "gemma3_text", "sliding_window": 24, "sliding_window_pattern": 2, "mm_tokens_per_image": 4},
        "vision_config": SIGLIP | {"model_type": "siglip_vision_model", "image_size": 16, "patch_size": 4},
    },
}


def build(folder, config):
    from mlx_vlm.utils import get_model_and_args, update_module_configs

    folder.mkdir()
    module, _ = get_model_and_args(config=config)
    parsed = module.ModelConfig.from_dict(own := copy.deepcopy(config))
    if "vision_config" in config:
        parsed = update_module_configs(parsed, module, own, ["text", "vision"])
    tiny.write(folder, config, module.Model(parsed))
    return folder


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return cache(lambda name: build(tmp_path_factory.mktemp(name) / "m", CONFIGS[name] | {"model_type": name}))


@pytest.fixture(autouse=True)
def _no_processor(monkeypatch):
    """The prompts here are made by hand, as a processor would make them."""
    from transformers import AutoTokenizer

    monkeypatch.setattr("mlx_vlm.utils.load_image_processor", lambda *_, **__: None)
    monkeypatch.setattr("mlx_vlm.utils.load_processor", lambda path, *_, **__: AutoTokenizer.from_pretrained(path))


def shown(name, *parts):
    """A prompt of lists of tokens, and of numbers, each of which is another image."""
    seeds = [part for part in parts if isinstance(part, int)]
    place = [START, *[IMAGE] * (4 if name == "gemma3" else 6), END]
    tokens = [token for part in parts for token in (place if isinstance(part, int) else part)]
    if not seeds:
        return Prompt(tokens)
    shape = (1, 3, 16, 16) if name == "gemma3" else (24, 96)
    inputs = {"pixel_values": mx.concatenate([mx.random.normal(shape, key=mx.random.key(seed)) for seed in seeds])}
    inputs["attention_mask"] = mx.ones((1, len(tokens)), mx.int32)
    if name != "gemma3":
        inputs["image_grid_thw"] = mx.array([[1, 4, 6]] * len(seeds))
    mx.eval(inputs)
    return Prompt(tokens, Media(inputs, tuple(f"image {seed}" for seed in seeds)))


def upstream(folder, given, count=8):
    from mlx_vlm.generate import generate_step
    from mlx_vlm.utils import load_model

    inputs = dict(given.media.inputs if given.media else {})
    pixels, mask = inputs.pop("pixel_values", None), inputs.pop("attention_mask", None)
    steps = generate_step(mx.array([given.tokens]), load_model(folder), pixels, mask, max_tokens=count, **inputs)
    return [token for token, _ in steps]


@pytest.mark.parametrize("name", CONFIGS)
def test_prompts_with_and_without_images_share_a_batch(name, seeing):
    prompts = [
        shown(name, prompt(3), 1, prompt(20, 1)),
        shown(name, prompt(3), 2, prompt(20, 1)),
        shown(name, prompt(9, 2)),
        shown(name, 3, prompt(2), 4, prompt(5, 3)),
    ]
    with Rig(seeing(name), "vlm", prefill_step_size=7) as rig:
        with rig.paused():
            answers = [rig.ask(each, 12) for each in prompts]
        assert [answer.tokens for answer in answers] == [upstream(seeing(name), each, 12) for each in prompts]
        assert answers[0].tokens != answers[1].tokens


@pytest.mark.parametrize("name", CONFIGS)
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
            ([*opening, said, prompt(5, 3), 2, prompt(2)], {0} if name == "gemma3" else {read, read + 1}, None),
            ([prompt(3), 2, prompt(30, 1), said, prompt(5, 2)], {0, 4}, None),
            ([shown(name, *opening).tokens[:5], prompt(3, 4)], {0, 4}, None),
        ]:
            answer = rig.ask(shown(name, *parts))
            assert answer.tokens == upstream(seeing(name), shown(name, *parts))
            assert answer.last.cached_tokens in cached
            assert encodings in (None, len(encoded))


@pytest.mark.parametrize("name", CONFIGS)
def test_an_answer_that_was_set_aside_goes_on_where_it_was(name, seeing):
    given = shown(name, prompt(3), 1, prompt(5, 1))
    with Rig(seeing(name), "vlm", prompt_cache_bytes=0) as rig:
        loop = rig.engine._loop

        def interrupt(answer):
            if len(answer.so_far) in (1, 5):
                loop.post(lambda: loop._set_aside(answer.running))

        assert rig.ask(given, 12, interrupt).tokens == upstream(seeing(name), given, 12)


def test_a_draft_model_changes_no_token(seeing, tmp_path):
    from mlx_vlm.speculative.drafters import qwen3_dflash

    config = TEXT | {"model_type": "qwen3", "num_hidden_layers": 1, "block_size": 4, "num_target_layers": 2}
    config |= {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0]}, "architectures": ["DFlashDraftModel"]}
    tiny.write(tmp_path, config, qwen3_dflash.Model(qwen3_dflash.ModelConfig.from_dict(config)))
    first, other = shown("qwen3_5", prompt(20)), shown("qwen3_5", prompt(3), 1, prompt(5, 1))
    with Rig(seeing("qwen3_5"), "vlm", draft_model=str(tmp_path), prefill_step_size=7) as rig:
        helped, speculate = [], rig.engine._backend.speculate
        rig.engine._backend.speculate = lambda job: helped.append(speculate(job)) or helped[-1]
        with rig.paused():
            answers = [rig.ask(first), rig.ask(other)]
        assert [answer.tokens for answer in answers] == [upstream(seeing("qwen3_5"), each) for each in (first, other)]
        assert set(helped) == {True, False}
        for given in (first, other):
            helped.clear()
            again = rig.ask(given)
            assert (again.tokens, set(helped)) == (upstream(seeing("qwen3_5"), given), {True})
            assert again.last.cached_tokens == len(given.tokens) - 1
        assert len(rig.ask(first, sampler=Sampler(temperature=1.0)).tokens) == 8
