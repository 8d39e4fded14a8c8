"""The architectures that no small real model covers, on generated checkpoints under mlx-vlm's own code."""

import json
from importlib import import_module
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3
from PIL import Image

from tests.support.models import SMOLLM, snapshot
from tests.workers.chat.clients import connect, error_of
from tests.workers.vlm.samples import tiny_smolvlm
from workers.contract import vectors
from workers.runtime.estimates import Shape
from workers.vectors import upstream
from workers.vectors.models import input_bytes

QWEN3 = {
    "model_type": "qwen3",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "vocab_size": 49152,
    "max_position_embeddings": 512,
    "rope_theta": 10000,
    "tie_word_embeddings": True,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for file in snapshot(SMOLLM).glob("tokenizer*"):
        (folder / file.name).symlink_to(file)
    (folder / "config.json").write_text(json.dumps(QWEN3))
    mx.random.seed(0)
    weights = dict(tree_flatten(qwen3.Model(qwen3.ModelArgs.from_dict(QWEN3)).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


@pytest.mark.slow
def test_a_language_model_embeds_alike_alone_and_beside_longer_and_empty_texts(model):
    with connect("embedding", model) as api:
        alone, beside = (api.post("/v1/embeddings", input=each).json()["data"] for each in ("a", ["a", "b " * 900, ""]))
    np.testing.assert_allclose(alone[0]["embedding"], beside[0]["embedding"], atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm([item["embedding"] for item in beside], axis=1), 1, atol=1e-5)


@pytest.mark.slow
def test_a_language_model_reranks_with_an_instruction_and_within_the_length_option(model):
    with connect("rerank", model, options={"max_length": 200}) as api:
        plain, told = (
            api.post("/v1/rerank", query="a", documents=["b " * 900], **more).json()
            for more in ({}, {"instruction": "Be strict."})
        )
        assert len(api.post("/v1/rerank", query="a", documents=["b", ""]).json()["results"]) == 2
        error_of(api.post("/v1/rerank", query="a", documents=[{"image": "data:image/png;base64,"}]), 400)
    assert plain["usage"]["prompt_tokens"] == 200
    assert plain["results"] != told["results"]


@pytest.mark.slow
def test_mlx_vlms_classes_take_the_pooling_that_they_are_given(model):
    tokens, mask = mx.array([[5, 6, 7]]), mx.ones((1, 3), mx.int32)
    first, last = (
        upstream.load_embedder(model, {"pooling_mode": mode})(tokens, attention_mask=mask).text_embeds
        for mode in ("cls", "lasttoken")
    )
    assert not mx.allclose(first, last, atol=0.01)


@pytest.mark.parametrize(("has_metal", "fits"), [(True, True), (False, False)])
def test_a_long_text_is_charged_for_attention_scores_only_where_they_are_kept(has_metal, fits, monkeypatch):
    monkeypatch.setattr(mx.metal, "is_available", lambda: has_metal)
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 128}
    assert (input_bytes(Shape.of(shape), 8192) < 2e9) is fits


@pytest.mark.slow
def test_an_image_reaches_the_model_as_pixels(tmp_path):
    def model(pixel_values, **_):
        return SimpleNamespace(text_embeds=pixel_values.mean().reshape(1, 1))

    processor = upstream.load_processor(tiny_smolvlm(tmp_path))
    dark, light = (
        upstream.embed_image(model, processor, Image.new("RGB", (9, 9), shade)) for shade in ("black", "white")
    )
    assert (dark[0].tolist(), light[0].tolist()) == ([-1], [1])


@pytest.mark.slow
def test_mlx_vlm_has_a_class_for_each_listed_architecture():
    remapping = upstream.utils.MODEL_REMAPPING | upstream.embedding_loader.EMBEDDING_MODEL_REMAPPING
    listed = vectors.ARCHITECTURES["embedding"] - {"mpnet"}
    for name in listed:
        assert callable(import_module(f"mlx_vlm.models.{remapping.get(name, name)}").Model)
    assert {name.replace("-", "_") for name, module in remapping.items() if module in listed} <= listed
    assert vectors.ARCHITECTURES["rerank"] == import_module("mlx_vlm.reranker")._RERANKER_KINDS.keys()


@pytest.mark.parametrize(
    ("kind", "config", "modules", "reason"),
    [
        ("embedding", {"model_type": "t5"}, [], "can't run the architecture 't5'"),
        ("embedding", {"model_type": "mpnet", "quantization": {"bits": 4}}, [], "unquantized"),
        ("embedding", {"model_type": "bert"}, ["Transformer", "LSTM"], "LSTM"),
        ("embedding", {"model_type": "xlm-roberta"}, ["Transformer", "Pooling", "Dense"], "model.safetensors"),
        ("rerank", {"model_type": "bert", "architectures": ["BertModel"]}, [], "no classifier"),
        (
            "rerank",
            {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_labels": 3},
            [],
            "3",
        ),
    ],
    ids=range(6),
)
def test_a_checkpoint_that_cannot_run_is_known_from_its_files(tmp_path, kind, config, modules, reason):
    (tmp_path / "modules.json").write_text(json.dumps([{"type": f"models.{name}", "path": name} for name in modules]))
    assert reason in vectors.why_not(kind, tmp_path, config)
