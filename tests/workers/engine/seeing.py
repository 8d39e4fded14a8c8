"""Small checkpoints of mlx-vlm's families, prompts for them as a processor would make them, and mlx-vlm's answers."""

import copy
from functools import cache

import mlx.core as mx
import pytest
from mlx.utils import tree_map

from tests.workers.engine import tiny
from workers.text.engine.interface import Media, Prompt, Token

AUDIO, START, IMAGE, VIDEO, END = 123, 124, 125, 126, 127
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
TILE = {"image_size": 16, "patch_size": 4}
WINDOWED = ["sliding_attention", "full_attention"]
GEMMA_4 = TEXT | {
    "global_head_dim": 64,
    "sliding_window": 24,
    "layer_types": WINDOWED,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
}
GEMMA_4_SEEING = SIGLIP | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "pooling_kernel_size": 2,
    "default_output_length": 4,
    "position_embedding_size": 16,
}
OMNI_TEXT = TEXT | MROPE | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
OMNI_TEXT |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
OMNI_HEARING = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
CONFIGS = {
    "qwen2_vl": TEXT | IDS | MROPE | {"vision_config": SEEING | {"embed_dim": 32, "hidden_size": 128}},
    "qwen3_vl": IDS
    | {
        "text_config": TEXT | MROPE | {"model_type": "qwen3_vl_text"},
        "vision_config": SEEING_3 | {"model_type": "qwen3_vl", "deepstack_visual_indexes": [0]},
    },
    "qwen3_5": IDS | {"text_config": QWEN_3_5, "vision_config": SEEING_3 | {"deepstack_visual_indexes": []}},
    "qwen3_omni_moe": {
        "enable_audio_output": False,
        "talker_config": {"text_config": OMNI_TEXT},
        "thinker_config": IDS
        | {
            "audio_token_id": AUDIO,
            "audio_config": OMNI_HEARING | {"output_dim": 128, "downsample_hidden_size": 8},
            "text_config": OMNI_TEXT,
            "vision_config": SEEING_3 | {"deepstack_visual_indexes": [0]},
        },
    },
    "gemma3": {
        "image_token_index": IMAGE,
        "hidden_size": 128,
        "text_config": TEXT
        | {"model_type": "gemma3_text", "sliding_window": 24, "sliding_window_pattern": 2, "mm_tokens_per_image": 4},
        "vision_config": SIGLIP | {"model_type": "siglip_vision_model", **TILE},
    },
    "gemma4": {
        "image_token_id": IMAGE,
        "audio_token_id": AUDIO,
        "audio_config": SIGLIP | {"output_proj_dims": 32},
        "text_config": GEMMA_4 | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": WINDOWED * 2},
        "vision_config": GEMMA_4_SEEING,
    },
    "glm4v": IDS
    | {
        "text_config": TEXT | {"model_type": "glm4v_text", "rope_scaling": {"mrope_section": [4, 6, 6]}},
        "vision_config": SEEING_3 | {"model_type": "glm4v", "image_size": 16},
    },
    "cohere_compass": IDS
    | {"text_config": TEXT | {"sliding_window": 24}, "vision_config": SEEING_3 | {"deepstack_visual_indexes": [0]}},
    "paligemma": {
        "image_token_index": IMAGE,
        "hidden_size": 128,
        "text_config": TEXT | {"model_type": "gemma"},
        "vision_config": SIGLIP | {"model_type": "siglip_vision_model", "projection_dim": 128, **TILE},
    },
    "mllama": {
        "image_token_index": IMAGE,
        "text_config": TEXT | {"cross_attention_layers": [1]},
        "vision_config": SIGLIP
        | {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64, **TILE},
    },
    "florence2": {
        "image_token_id": IMAGE,
        "text_config": {"d_model": 32, "vocab_size": tiny.VOCABULARY}
        | {
            f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 32))
        },
        "vision_config": {"depths": [1], "dim_embed": [32], "num_heads": [2], "num_groups": [2], "hidden_size": 32},
    },
    "diffusion_gemma": {
        "image_token_id": IMAGE,
        "canvas_length": 8,
        "generation_config": {"max_denoising_steps": 2},
        "text_config": GEMMA_4 | {"moe_intermediate_size": 32, "num_experts": 2, "top_k_experts": 1},
        "vision_config": GEMMA_4_SEEING,
    },
    "llada2_moe": TEXT | {"mask_token_id": 100, "first_k_dense_replace": 2},
}
# How many tokens stand for an image, in the families that take it as one tile. The others take rows of patches.
TILE_TOKENS = {"gemma3": 4, "gemma4": 4, "diffusion_gemma": 4, "paligemma": 16, "mllama": 1, "florence2": 1}


def build(folder, name):
    from mlx_vlm.utils import get_model_and_args, update_module_configs

    folder.mkdir()
    config = CONFIGS[name] | {"model_type": name, "eos_token_id": 0}
    module, _ = get_model_and_args(config=config)
    parsed = module.ModelConfig.from_dict(own := copy.deepcopy(config))
    if "vision_config" in config:
        parsed = update_module_configs(parsed, module, own, ["text", "vision", "audio"])
    model = module.Model(parsed)
    if name == "mllama":  # the gates through which it sees start out shut
        model.update(tree_map(lambda array: mx.ones(1) if array.shape == (1,) else array, model.parameters()))
    tiny.write(folder, config, model)
    return folder


def shown(name, *parts):
    """A prompt of lists of tokens, and of numbers, each of which is another image."""
    seeds = [part for part in parts if isinstance(part, int)]
    place = [START, *[IMAGE] * TILE_TOKENS.get(name, 6), END]
    tokens = [token for part in parts for token in (place if isinstance(part, int) else part)]
    if not seeds:
        return Prompt(tokens)
    shape = (4, 3, 16, 16) if name == "mllama" else (1, 3, 16, 16) if name in TILE_TOKENS else (24, 96)
    inputs = {"pixel_values": mx.concatenate([mx.random.normal(shape, key=mx.random.key(seed)) for seed in seeds])}
    inputs["attention_mask"] = mx.ones((1, len(tokens)), mx.int32)
    if name == "mllama":
        inputs["pixel_values"] = inputs["pixel_values"].reshape(1, -1, *shape)
        inputs["aspect_ratio_ids"] = mx.ones((1, len(seeds)), mx.int32)
        inputs["aspect_ratio_mask"] = mx.ones((1, len(seeds), 4), mx.int32)
    elif name not in TILE_TOKENS:
        inputs["image_grid_thw"] = mx.array([[1, 4, 6]] * len(seeds))
    mx.eval(inputs)
    return Prompt(tokens, Media(inputs, tuple(f"image {seed}" for seed in seeds)))


@cache
def loaded(folder):
    from mlx_vlm.utils import load_model

    return load_model(folder)


def upstream(folder, given, count=8):
    """The tokens of mlx-vlm's own greedy answer, each with its log probability."""
    from mlx_vlm.generate import generate_step

    model, inputs = loaded(folder), dict(given.media.inputs if given.media else {})
    model.language_model._position_ids = model.language_model._rope_deltas = None
    pixels, mask = inputs.pop("pixel_values", None), inputs.pop("attention_mask", None)
    tokens = mx.array([given.tokens])
    steps = generate_step(tokens, model, pixels, mask, max_tokens=count, prefill_step_size=None, **inputs)
    return [(token, pytest.approx(logprobs[token].item(), abs=2e-3)) for token, logprobs in steps]


def scored(answer):
    """To compare with `upstream`. With random weights, a small fault often changes no token."""
    assert answer.tokens
    return [(event.id, event.logprob) for event in answer.events if isinstance(event, Token)]
