"""Which checkpoints the `embedding` and `rerank` workers run. The router refuses others before it evicts anything."""

import json
from pathlib import Path
from typing import Any

# By `model_type`, with hyphens as underscores. These give a state for each token, and the worker applies the pooling
# and Dense modules that the checkpoint declares.
ENCODERS = frozenset(
    {"bert", "mpnet", "xlm_roberta", "modernbert", "llama_bidirec"}
    | {"qwen3", "qwen3_embedding", "gemma3_text", "gemma3_embedding"}
    | {"lfm2", "lfm2_embedding", "ministral3", "ministral3_embedding"}
)
# These make their vectors themselves, and most take images too.
SELF_POOLING = frozenset(
    {"siglip", "embedding_gemma2", "qwen3_vl_embedding", "llama_nemotron_vl_embedding", "granite_embedding_vision"}
    | {"mistral_contrastive", "lfm2_colbert", "colidefics3", "colqwen2_5"}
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


def why_not(kind: str, folder: Path, config: dict[str, Any]) -> str | None:
    """Why this checkpoint can't run as this kind, or None if it can."""
    name = architecture(config)
    if name not in ARCHITECTURES[kind]:
        known = ", ".join(sorted(ARCHITECTURES[kind]))
        return f"the {kind} worker can't run the architecture {name or 'unknown'!r}. It runs {known}."
    if kind == "rerank":
        return _why_no_classifier(config) if name in CLASSIFIERS else None
    try:
        modules = declared_modules(folder) if name in ENCODERS else []
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return f"its modules.json can't be read: {error}."
    for module, path in modules:
        if module not in MODULES:
            return f"its modules.json names a {module} module, and the worker runs only {', '.join(MODULES)}."
        if module in ("Pooling", "Dense") and not (path / "config.json").exists():
            # MLX conversions keep modules.json and drop the folders. Their model's own class then does the work.
            if not name.startswith("gemma3") and module == "Dense":
                return f"its modules.json names the Dense module {path.name}, whose config.json is missing."
        elif module == "Dense" and not (path / "model.safetensors").exists():
            return f"its Dense module {path.name} has no model.safetensors."
    return None


def _why_no_classifier(config: dict[str, Any]) -> str | None:
    if "ForSequenceClassification" not in str(config.get("architectures")):
        return "it has no classifier to score documents with. If it makes embeddings, use /v1/embeddings."
    labels = config.get("num_labels") or len(config.get("id2label") or [0])
    return None if labels == 1 else f"it is a classifier with {labels} labels, and a reranker has one."
