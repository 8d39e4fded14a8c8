"""What a conversation takes, as the router works it out from a model's files."""

import json

import pytest

from router.models import gguf, state
from tests.support import families


@pytest.mark.parametrize("family", families.FAMILIES)
def test_it_is_what_the_models_own_cache_holds(family, tmp_path):
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    from workers.text.engine.layers import size_bytes

    families.build(tmp_path, family)
    model, _ = load_model(tmp_path)
    cache = make_prompt_cache(model)
    for count in (1023, 1):  # a window holds the whole of a long step
        mx.eval(model(mx.zeros((1, count), mx.int32), cache=cache))
    worked_out = state.of_config(json.loads((tmp_path / "config.json").read_text())).size_bytes(1024, 4)
    assert worked_out == pytest.approx(size_bytes(cache), rel=0.03)


def test_at_real_widths_only_full_layers_grow():
    qwen3_8b = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    assert state.of_config(qwen3_8b).size_bytes(30_000, 2) == 30_000 * 147_456
    qwen3_5_4b = {"num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
    qwen3_5_4b |= {"full_attention_interval": 4, "linear_num_value_heads": 32}
    qwen3_5_4b |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    kept = state.of_config({"text_config": qwen3_5_4b})
    assert kept.size_bytes(30_000, 2) == 30_000 * 32_768 + 24 * 2**21
    assert kept.tokens_within(kept.size_bytes(30_000, 2), 262_144, 2) == 30_000


def test_a_gguf_models_sliding_and_recurrent_layers_do_not_grow_with_its_context():
    def size_bytes(architecture, **values):
        values = {"block_count": 12, "attention.head_count": 8, "embedding_length": 1024} | values
        named = {f"{architecture}.{key}": value for key, value in values.items()}
        return state.of_gguf(gguf.Header({"general.architecture": architecture, **named})).size_bytes(32768, 2)

    layer_bytes = 2 * 1024 * 2
    assert size_bytes("llama") == 12 * layer_bytes * 32768
    assert size_bytes("gemma3", **{"attention.sliding_window": 1024}) == layer_bytes * (2 * 32768 + 10 * 4608)
    assert size_bytes("lfm2", **{"attention.head_count_kv": [0, 0, 8] * 4}) == 4 * layer_bytes * 32768
    recurrent = {"full_attention_interval": 4, "ssm.inner_size": 1024, "ssm.state_size": 128}
    assert size_bytes("qwen35", **recurrent) == 3 * layer_bytes * 32768 + 9 * 4 * 1024 * 128 * 4


@pytest.mark.parametrize("value", [None, -1, 10**30, "x", [None], {}, 1.5])
def test_a_config_of_any_make_gives_a_size(value):
    keys = ("num_hidden_layers", "layer_types", "sliding_window_pattern", "num_attention_heads", "text_config")
    for key in keys:
        assert state.of_config({"num_hidden_layers": 2, "hidden_size": 8, key: value}).size_bytes(10, 2) >= 0
