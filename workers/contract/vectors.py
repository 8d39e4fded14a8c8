"""Which checkpoints the `embedding` and `rerank` workers run. The router refuses others before it evicts anything."""

import json
from pathlib import Path
from typing import Any

# By `model_type`, with hyphens as underscores. These give a state for each token, and the worker applies the pooling
# and Dense modules that the checkpoint declares.
ENCODERS = frozenset(
    {"bert", "mpnet", "xlm_roberta", "modernbert", "llama_bidirec"}
    | {"qwen3", "qwen3_embedding", "lfm2", "lfm2_embedding", "ministral3", "ministral3_embedding"}
)
# These make their vectors themselves, and some take images too.
SELF_POOLING = frozenset(
    {"siglip", "embedding_gemma2", "qwen3_vl_embedding", "llama_nemotron_vl_embedding", "granite_embedding_vision"}
    | {"mistral_contrastive", "lfm2_colbert", "colidefics3", "colqwen2_5", "gemma3_text", "gemma3_embedding"}
    | {"modernvbertr2_granite_naflex_qformer"}
)
CLASSIFIERS = frozenset({"bert", "modernbert", "xlm_roberta"})
ARCHITECTURES = {"embedding": ENCODERS | SELF_POOLING, "rerank": CLASSIFIERS | {"qwen3", "qwen3_vl"}}

MODULES = ("Transformer", "Pooling", "Dense", "Normalize")


def architecture(config: dict[str, Any]) -> str:
    return str(config.get("model_type") or "").lower().replace("-", "_")


def declared_modules(folder: Path) -> list[tuple[str, Path]]:
    """The class and folder of each sentence-transformers module, in the order that they run."""
    listing = folder / "modules.json"
    modules = json.loads(listing.read_bytes()) if listing.exists() else []
    return [(module["type"].rpartition(".")[2], folder / module["path"]) for module in modules]


def makes_own_vectors(folder: Path, name: str) -> bool:
    """LFM2 with a Dense module straight after the transformer is ColBERT, which gives a vector for each token."""
    return name in SELF_POOLING or (name == "lfm2" and (folder / "1_Dense").exists())


def why_not(kind: str, folder: Path, config: dict[str, Any]) -> str | None:
    """Why this checkpoint can't run as this kind, or None if it can."""
    name = architecture(config)
    if name not in ARCHITECTURES[kind]:
        known = ", ".join(sorted(ARCHITECTURES[kind]))
        return f"the {kind} worker can't run the architecture {name or 'unknown'!r}. It runs {known}."
    if kind == "rerank":
        return _why_no_classifier(config) if name in CLASSIFIERS else None
    if name == "mpnet" and (config.get("quantization") or config.get("hidden_act", "gelu") != "gelu"):
        return "MPNet runs only unquantized, and with the gelu activation."
    try:
        modules = [] if makes_own_vectors(folder, name) else declared_modules(folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return f"its modules.json can't be read: {error}."
    is_pooled = False
    for module, path in modules:
        if module not in MODULES:
            return f"its modules.json names a {module} module, and the worker runs only {', '.join(MODULES)}."
        # Some MLX conversions keep modules.json and drop the folders, which is harmless only for the pooling.
        is_pooled = is_pooled or (module == "Pooling" and (path / "config.json").exists())
        if module == "Dense" and not all((path / file).exists() for file in ("config.json", "model.safetensors")):
            return f"its Dense module {path.name} needs a config.json and a model.safetensors."
        if module == "Dense" and not is_pooled:
            return f"its Dense module {path.name} follows no Pooling module."
    return None


def _why_no_classifier(config: dict[str, Any]) -> str | None:
    if "ForSequenceClassification" not in str(config.get("architectures")):
        return "it has no classifier to score documents with. If it makes embeddings, use /v1/embeddings."
    labels = config.get("num_labels") or len(config.get("id2label") or [0])
    return None if labels == 1 else f"it is a classifier with {labels} labels, and a reranker has one."
