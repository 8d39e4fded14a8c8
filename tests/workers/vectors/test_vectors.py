"""Embeddings and reranking, on real models."""

import base64

import httpx2
import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse
from safetensors.numpy import save_file

from tests.support.models import MINILM, RERANKER, snapshot
from tests.workers.chat.clients import NAME, connect, error_of, goes_idle
from tests.workers.vectors import cases
from tests.workers.vlm.samples import png

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["A kitten is asleep on the sofa, in the sun.", "Interest rates rose.", "The cat naps."]
DOCUMENTS = ["Dogs bark at night.", "Rome is in Italy.", {"text": "Paris is the capital of France."}]


@pytest.fixture(scope="module")
def embedder(site):
    with connect("embedding", snapshot(MINILM), allow_paths=[str(site.allowed)], options={"batch_size": 2}) as clients:
        yield clients


@pytest.fixture(scope="module")
def reranker(site):
    with connect("rerank", snapshot(RERANKER), allow_paths=[str(site.allowed)], options={"batch_size": 2}) as clients:
        yield clients


def embed(api, texts, **fields):
    return np.array([item.embedding for item in api.openai.embeddings.create(model=NAME, input=texts, **fields).data])


def least_cosine(api, name):
    ours, theirs = embed(api, cases.TEXTS), np.load(cases.RECORDED)[name]
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-5)
    return ((ours * theirs).sum(axis=1) / np.linalg.norm(theirs, axis=1)).min()


def test_embeddings_have_the_official_type(embedder):
    answer = CreateEmbeddingResponse.model_validate(embedder.post(EMBEDDINGS, input="Hi", dimensions=None).json())
    assert (answer.model, len(answer.data[0].embedding), answer.usage.prompt_tokens) == (NAME, 384, 3)


def test_like_texts_are_close_and_keep_their_order_across_batches(embedder):
    kitten, rates, cat = together = embed(embedder, TEXTS)
    assert kitten @ cat > kitten @ rates + 0.3
    np.testing.assert_allclose(together, [embed(embedder, text)[0] for text in TEXTS], atol=1e-4)


def test_base64_holds_the_same_numbers(embedder):
    floats, encoded = (
        embedder.post(EMBEDDINGS, input="Hi", encoding_format=name).json()["data"][0]["embedding"]
        for name in ("float", "base64")
    )
    assert np.frombuffer(base64.b64decode(encoded), "<f4").tolist() == floats


def test_dimensions_shortens_a_vector_and_keeps_its_length_one(embedder):
    start = embed(embedder, "Hi")[0][:64]
    np.testing.assert_allclose(embed(embedder, "Hi", dimensions=64)[0], start / np.linalg.norm(start), atol=1e-6)


def test_a_text_is_cut_to_what_the_model_reads(embedder):
    assert embedder.post(EMBEDDINGS, input="word " * 100_000).json()["usage"]["prompt_tokens"] == 256


def test_texts_that_differ_only_past_the_declared_length_get_the_same_vector(embedder):
    first, second = embed(embedder, ["word " * 254 + ending * 50 for ending in ("cat ", "tax ")])
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_text_after_a_long_blank_is_still_read(embedder):
    np.testing.assert_allclose(embed(embedder, " " * 30_000 + "cat"), embed(embedder, "cat"), atol=1e-6)


def test_without_truncate_a_text_that_would_be_cut_is_refused(embedder):
    assert embedder.post(EMBEDDINGS, input="word " * 254, truncate=False).status_code == 200
    error = error_of(embedder.post(EMBEDDINGS, input=["a", "word " * 255], truncate=False), 400)
    assert (error["code"], error["message"][:7]) == ("context_length_exceeded", "Input 1")
    assert embedder.post(EMBEDDINGS, input="word " * 255, truncate="END").status_code == 200


def test_only_a_well_formed_data_url_is_an_image(embedder):
    url = f"data:image/png;base64,{base64.b64encode(png('red')).decode()}"
    texts = ["data:image/png is a kind of URL", "data:image/png ", "data:image/svg+xml,<svg/>", f"{url} is red."]
    assert embed(embedder, texts).shape == (4, 384)
    for image in (url, f"{url}\n", url.replace(";", ";name=red.png;"), f"{url[:60]}\r\n{url[60:]}"):
        assert "only text" in error_of(embedder.post(EMBEDDINGS, input=image), 400)["message"]


def test_a_long_answer_comes_in_parts_that_make_one_object(embedder):
    response = embedder.post(EMBEDDINGS, input=["a"] * 100)
    assert "Content-Length" not in response.headers
    assert [item["index"] for item in response.json()["data"]] == list(range(100))


def test_minilm_gives_sentence_transformers_vectors(embedder):
    assert least_cosine(embedder, MINILM) >= 0.9999


@pytest.mark.slow
@pytest.mark.parametrize("repo", cases.MODELS[1:])
def test_other_real_models_give_sentence_transformers_vectors(repo):
    with connect("embedding", snapshot(repo), float32=True) as api:
        assert least_cosine(api, repo) >= 0.9999


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.VARIANTS)
def test_declared_pooling_dense_modules_and_length_hold_under_a_path_with_odd_characters(name, tmp_path):
    with connect("embedding", cases.variant(tmp_path / "Disk [1]/mödel *?", **cases.VARIANTS[name])) as api:
        assert least_cosine(api, name) >= 0.9999


@pytest.mark.slow
def test_the_length_option_replaces_the_declared_one_up_to_the_last_position():
    with connect("embedding", snapshot(MINILM), options={"max_length": 9000}) as api:
        assert api.post(EMBEDDINGS, input="word " * 1000).json()["usage"]["prompt_tokens"] == 512
        # The copy that declares no length reads 512 tokens, as this model did when it was first served.
        assert least_cosine(api, "no-length") >= 0.9999


@pytest.mark.slow
def test_numbers_that_are_not_finite_are_an_error(tmp_path):
    folder = cases.variant(tmp_path / "model", **cases.VARIANTS["dense"])
    save_file({"linear.weight": np.full((64, 128), np.nan, "float32")}, folder / "3_Dense/model.safetensors")
    with connect("embedding", folder) as api:
        assert "finite" in error_of(api.post(EMBEDDINGS, input="a"), 500)["message"]


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"input": None}, "`input`"),
        ({"input": []}, "`input`"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": [[1, 2]]}, "Send text"),
        ({"input": [{"a": 1}]}, "strings"),
        ({"dimensions": 385}, "384 or less"),
        ({"encoding_format": "int8"}, "base64"),
        ({"adapter_path": "/nowhere"}, "one model"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_embedding_request_gets_400_with_advice(embedder, fields, advice):
    assert advice in error_of(embedder.post(EMBEDDINGS, **{"input": "a", **fields}), 400)["message"]


def test_embedding_is_reported_and_stops_when_the_client_leaves(embedder):
    with pytest.raises(httpx2.ReadTimeout):
        embedder.http.post(EMBEDDINGS, json={"input": ["word " * 500] * 2048}, timeout=1)
    assert embedder.worker.expect("progress")
    assert goes_idle(embedder.worker)


def test_reranking_puts_the_relevant_document_first(reranker):
    answer = reranker.post(RERANK, model="/nowhere", query="What is France's capital?", documents=DOCUMENTS).json()
    scores = [result["relevance_score"] for result in answer["results"]]
    assert (answer["model"], answer["results"][0]["index"], len(scores)) == (NAME, 2, 3)
    assert scores == sorted(scores, reverse=True)


def test_scores_are_sentence_transformers_own_for_long_and_empty_documents_too(reranker):
    results = reranker.post(RERANK, query=cases.QUERY, documents=cases.DOCUMENTS).json()["results"]
    scores = [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]
    np.testing.assert_allclose(scores, np.load(cases.RECORDED)[RERANKER], rtol=1e-3)


def test_reranking_can_return_the_best_documents(reranker):
    answer = reranker.post(RERANK, query="Where is Rome?", documents=DOCUMENTS, top_n=1, return_documents=True).json()
    assert [result["document"] for result in answer["results"]] == [{"text": "Rome is in Italy."}]


@pytest.mark.parametrize(
    "fields", [{"documents": []}, {"query": ""}, {"top_n": 0}, {"instruction": "Be strict."}], ids=str
)
def test_a_bad_rerank_request_gets_400(reranker, fields):
    error = error_of(reranker.post(RERANK, **{"query": "a", "documents": ["b"], **fields}), 400)
    assert next(iter(fields)) in error["message"]


@pytest.mark.parametrize("key", ["image", "image_url", "url", "video", "video_url"])
def test_neither_kind_reads_a_forbidden_file_or_url(embedder, reranker, site, key):
    for source in (str(site.private / "red.png"), f"{site.url}/red.png"):
        item = {"type": "image", key: source}
        if key in ("image", "url"):
            error_of(embedder.post(EMBEDDINGS, input=["a", item]), 403)
        if key != "url":
            error_of(reranker.post(RERANK, query="a", documents=[item]), 403)
            error_of(reranker.post(RERANK, query=item, documents=["a"]), 403)
    assert site.visits == []


def test_each_kind_serves_only_its_own_route(embedder, reranker):
    assert EMBEDDINGS in error_of(embedder.post(RERANK), 404)["message"]
    assert RERANK in error_of(reranker.post("/v1/chat/completions"), 404)["message"]
