import mlx.core as mx
import pytest

from workers.runtime.estimates import Correction, Shape

MB = 2**20


def config(hidden, inner, heads, key_heads, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": key_heads} | more


QWEN3 = config(4096, 12288, 32, 8, head_dim=128)
QWEN3_5 = config(2560, 9216, 16, 4, head_dim=256)
GPT_OSS = config(2880, 2880, 64, 8, head_dim=64)
PHI3 = config(3072, 8192, 32, 32)
DEEPSEEK_V2_LITE = config(2048, 10944, 16, 16, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
GEMMA4 = config(5376, 21504, 32, 16, head_dim=256, global_head_dim=512)
GEMMA2 = config(4608, 36864, 32, 16, head_dim=128, attn_logit_softcapping=50.0)
VISION = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}


@pytest.fixture
def metal(monkeypatch):
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)


@pytest.mark.parametrize(
    ("model", "fused_for"),
    [
        (QWEN3, [1, 4, 8, 9, 2048]),
        (PHI3, [1, 4, 8, 9, 2048]),
        (GPT_OSS, [1, 4, 9, 2048]),  # eight queries for each of eight heads are too many for the small kernel
        (QWEN3_5, [1, 4, 8]),
        (DEEPSEEK_V2_LITE, [1, 4, 8]),
        (DEEPSEEK_V2_LITE | {"head_dim": 64}, [1, 4, 8]),
        (VISION, [9, 2048]),
        (GEMMA4, []),
        (GEMMA2, []),
    ],
)
def test_metal_fuses_attention_by_the_heads_widths_and_the_number_of_queries(metal, model, fused_for):
    assert [tokens for tokens in (1, 4, 8, 9, 2048) if Shape.of(model).is_fused(tokens)] == fused_for


def test_a_step_deep_in_a_prompt_takes_gigabytes_only_where_scores_are_held(metal, monkeypatch):
    def gigabytes(model, **more):
        return round(2 * Shape.of(model).numbers(2048, 30_000, **more) / 1e9)

    assert [gigabytes(model) for model in (QWEN3, QWEN3_5, DEEPSEEK_V2_LITE, GEMMA4)] == [0, 4, 4, 8]
    assert gigabytes(QWEN3, is_fusable=False) == 8
    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    assert gigabytes(QWEN3) == 8


@pytest.mark.skipif(mx.metal.is_available(), reason="it is about attention that isn't fused")
def test_the_formula_covers_what_mlx_takes_for_attention_and_not_much_more():
    queries, keys = mx.ones((1, 16, 64, 8)), mx.ones((1, 16, 4096, 8))
    mx.eval(queries, keys)
    correction, formula_bytes = Correction(1, 0), 4 * Shape.of(config(128, 128, 16, 16)).numbers(64, 4096)
    with correction.measuring(formula_bytes):
        mx.eval(mx.fast.scaled_dot_product_attention(queries, keys, keys, scale=1, mask="causal"))
    assert 0.4 < correction.corrected(formula_bytes) / formula_bytes < 1.1


def test_an_estimate_rises_at_once_and_falls_when_the_heavy_step_has_been_forgotten():
    correction = Correction(margin=1.25)
    assert correction.corrected(100 * MB) == 125 * MB
    correction.record(100 * MB, 200 * MB)
    for _ in range(15):
        correction.record(100 * MB, 10 * MB)
    assert (correction.corrected(100 * MB), correction.lowest(100 * MB)) == (250 * MB, 10 * MB)
    correction.record(100 * MB, 10 * MB)
    assert correction.corrected(100 * MB) == 50 * MB


def test_light_work_does_not_lower_the_estimate_for_much_heavier_work():
    correction = Correction(margin=1)
    correction.record(1 * MB, 7 * MB)  # too small to say anything
    correction.record(20 * MB, 10 * MB)
    assert [correction.corrected(size * MB) / MB for size in (2, 20, 40, 2000)] == [1, 10, 20, 2000]


@pytest.mark.parametrize(("limit_mb", "corrected_mb"), [(float("inf"), 64), (100, 16), (40, 40)])
def test_what_mlx_takes_by_running_ahead_counts_only_beyond_its_limit(limit_mb, corrected_mb):
    correction = Correction(margin=1)
    with correction.measuring(16 * MB, mx.get_active_memory() + limit_mb * MB):
        mx.eval(mx.arange(16 * MB))
    assert round(correction.corrected(16 * MB) / MB) == corrected_mb
