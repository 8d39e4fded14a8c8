"""The real models that tests run."""

from functools import cache

from router.models.sources import hub

WHISPER = "openai/whisper-tiny"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_WANTED = (".json", ".safetensors", ".txt", ".jinja", ".model")


@cache
def snapshot(repo_id):
    """The model's folder in the hub's cache. A model that is there already needs no network."""
    if not hub.cached_snapshot(repo_id):
        _fetch(repo_id)
    return hub.snapshot(repo_id)


def _fetch(repo_id):
    """File by file, as the router does. `snapshot_download` also needs a listing by commit, which a mirror may lack."""
    from huggingface_hub import hf_hub_download, model_info

    info = model_info(repo_id)
    for name in (file.rfilename for file in info.siblings):
        if name.endswith(_WANTED) and not name.startswith(("onnx/", "openvino/")):
            hf_hub_download(repo_id, name, revision=info.sha, cache_dir=hub.cache_folder())
    hub.point_to(repo_id, None, info.sha)
