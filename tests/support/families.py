"""Tiny checkpoints of the families that agents run on, each with its real chat template and its sort of cached state.

The weights are random, but attention is sharp, so the greedy text depends on tokens far back. They say only WORDS, and
never end an answer. A checkpoint of the uncut state costs as much as a hundred or more tokens' keys and values, as it
does in the real models.
"""

import copy
import json
from dataclasses import dataclass
from importlib import import_module, metadata

import mlx.core as mx
from mlx.utils import tree_flatten
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

CONTEXT_TOKENS = 131_072
_SYLLABLES = [consonant + vowel for consonant in "klmnt" for vowel in "aeio"]
WORDS = [first + second for first in _SYLLABLES for second in _SYLLABLES]  # after a space, each is one token
VOCABULARY = 832
TOKEN_BYTES = 2 * 32 * 4  # a token's keys and values in one layer

_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT_TOKENS,
    "tie_word_embeddings": False,
}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
_CHATML = "<|im_end|> <|im_start|> <|endoftext|>"
_QWEN_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_QWEN_3_5 = {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 1,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "type": "default",
        "mrope_section": [2, 1, 1],
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
    },
}
_QWEN_3_5_VISION = {
    "model_type": "qwen3_5",
    "depth": 1,
    "num_heads": 2,
    "patch_size": 4,
    "hidden_size": 32,
    "intermediate_size": 32,
    "out_hidden_size": _COMMON["hidden_size"],
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [],
}
_QWEN_3_5_MEDIA = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


@dataclass(frozen=True)
class Family:
    template: str  # its name among trl's
    config: dict
    special: str  # markers; the first ends an answer
    tags: str = ""  # markers that decoding keeps


FAMILIES = {
    "qwen3": Family("qwen3", _COMMON | {"model_type": "qwen3", "rope_theta": 1e6}, _CHATML, _QWEN_TAGS),
    "gemma4": Family(
        "gemma4_v5",
        _COMMON
        | _WINDOWED
        | {"model_type": "gemma4_text", "sliding_window": 512, "global_head_dim": 32, "num_kv_shared_layers": 0}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
        '<turn|> <|turn> <bos> <|think|> <|channel> <channel|> <|"|> <|tool> <tool|> '
        "<|tool_call> <tool_call|> <|tool_response> <tool_response|>",
    ),
    "qwen3_5": Family(
        "qwen3_5_think",
        {"model_type": "qwen3_5", "text_config": _COMMON | _QWEN_3_5, "vision_config": _QWEN_3_5_VISION},
        " ".join([_CHATML, *_QWEN_3_5_MEDIA.values()]),
        _QWEN_TAGS,
    ),
    "gpt_oss": Family(
        "gptoss",
        _COMMON
        | _WINDOWED
        | {"model_type": "gpt_oss", "sliding_window": 128, "num_local_experts": 2, "num_experts_per_tok": 2},
        "<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
    ),
}


def build(folder, name, seed=0):
    family = FAMILIES[name]
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(family)
    tokenizer.save(str(folder / "tokenizer.json"))
    end = family.special.split()[0]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "pad_token": end}
    settings |= {"bos_token": "<bos>"} if "<bos>" in family.special else {}
    config = family.config | {"eos_token_id": tokenizer.token_to_id(end)}
    files = {"tokenizer_config.json": settings, "config.json": config}
    if "vision_config" in config:
        config |= {key: tokenizer.token_to_id(marker) for key, marker in _QWEN_3_5_MEDIA.items()}
        files["preprocessor_config.json"] = {"processor_class": "Qwen3VLProcessor", "patch_size": 4, "merge_size": 2}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    template = metadata.distribution("trl").locate_file(f"trl/chat_templates/{family.template}.jinja")
    (folder / "chat_template.jinja").write_bytes(template.read_bytes())
    spoken = [tokenizer.token_to_id(f"Ġ{word}") for word in WORDS]
    weights = _weights(name, _model(copy.deepcopy(config)), spoken, seed)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata={"format": "mlx"})
    return folder


def _tokenizer(family):
    """Byte-level BPE, whose only merges spell WORDS."""
    starts = sorted({f"Ġ{word[:length]}" for word in WORDS for length in range(1, len(word) + 1)})
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *starts]
    merges = [(start[:-1], start[-1]) for start in starts]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(family.special.split())
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in family.tags.split()])
    assert tokenizer.get_vocab_size() <= VOCABULARY
    return tokenizer


def _model(config):
    if "vision_config" not in config:
        module = import_module(f"mlx_lm.models.{config['model_type']}")
        return module.Model(module.ModelArgs.from_dict(config))
    from mlx_vlm.utils import update_module_configs

    module = import_module(f"mlx_vlm.models.{config['model_type']}")
    parsed = module.ModelConfig.from_dict(copy.deepcopy(config))
    return module.Model(update_module_configs(parsed, module, config, ["text", "vision"]))


def _weights(family, model, spoken, seed):
    mx.random.seed(seed)
    is_gemma = family == "gemma4"
    weights = {}
    for name, array in tree_flatten(model.parameters()):
        if array.ndim >= 2:
            array = mx.random.normal(array.shape) / max(array.shape[-1], array.shape[-2] * ("conv" in name)) ** 0.5
        elif name.endswith("bias"):
            array = mx.zeros_like(array)
        if name.endswith("embed_tokens.weight") and not is_gemma:  # Gemma scales its own
            array *= 4
        elif name.endswith("q_norm.weight"):
            array *= 0.7 if is_gemma else 4  # Gemma doesn't divide its scores by the root of a head's width
        elif name.endswith("o_proj.weight") or (name.endswith("q_proj.weight") and family == "gpt_oss"):
            array *= 4  # gpt-oss has no norm of its queries
        elif name.endswith("A_log"):  # from a memory of thousands of tokens to one of a few
            array = mx.linspace(-8, -1, array.size)
        elif name.endswith("lm_head.weight"):
            array *= mx.zeros((VOCABULARY, 1)).at[mx.array(spoken)].add(4)
        weights[name] = array
    return weights
