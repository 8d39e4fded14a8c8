"""Small checkpoints with random weights, one for each sort of cache. Every token depends on all those before it."""

import json
import string
from importlib import import_module

import mlx.core as mx
from mlx.utils import tree_flatten
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

PIECES = ["[END]", *string.printable]
VOCABULARY = 128
WINDOW = 24

COMMON = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 100_000,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}
SHAPES = {
    "plain": {"model_type": "llama"},
    "sliding": {
        "model_type": "llama",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": WINDOW,
    },
    "recurrent": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "tie_word_embeddings": True,
        "norm_eps": 1e-6,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 128,
        "block_ff_dim": 128,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
}
# 64 KiB of cache for each token, on weights that take little time.
WIDE = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "num_hidden_layers": 16,
}
TEMPLATE = (
    "{% for each in messages %}<{{ each.role }}>{{ each.content }};{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)


def build(folder, shape="plain", seed=0, **changes):
    folder.mkdir(exist_ok=True, parents=True)
    config = COMMON | SHAPES[shape] | changes
    module = import_module(f"mlx_lm.models.{config['model_type']}")
    write(folder, config, module.Model(module.ModelArgs.from_dict(config)), seed)
    return folder


def write(folder, config, model, seed=0):
    tokenizer = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(PIECES)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": PIECES[0], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))
    mx.random.seed(seed)
    # A library's own first weights are so small that the last token alone would decide the next.
    weights = {
        name: array if array.ndim < 2 else mx.random.normal(array.shape) * 1.5 / (array.size / array.shape[0]) ** 0.5
        for name, array in tree_flatten(model.parameters())
    }
    mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata={"format": "mlx"})
