"""The texts and checkpoints whose vectors were recorded from sentence-transformers, in `recorded.npz`.

To record them again, run `python -m tests.workers.vectors.cases` where sentence-transformers is installed.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support.models import MINILM, RERANKER, snapshot

RECORDED = Path(__file__).with_name("recorded.npz")
MODELS = (
    MINILM,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
)

_TOPICS = ("harbour cranes", "sourdough", "glaciers", "tax law", "violin strings", "bee colonies", "night trains")
_ESSAY = " ".join(
    f"Paragraph {n} explains how {_TOPICS[n // 8 % 7]} changed in {1900 + 7 * n}, and who noticed." for n in range(56)
)
TEXTS = [
    "A cat sleeps on the sofa.",
    "  Wie spät ist es in 東京? 🙂\n",
    "",
    _ESSAY[:2000],
    _ESSAY,  # past 512 tokens
]
QUERY = "How did glaciers change?"
DOCUMENTS = ["Glaciers have been shrinking since 1900.", "", "Sourdough needs a starter.", _ESSAY]

# Copies of all-MiniLM-L6-v2 that declare something else.
VARIANTS = {
    "dense": {
        "dense": [(128, "torch.nn.modules.activation.Tanh", True), (64, "torch.nn.modules.linear.Identity", False)]
    },
    "cls": {"pooling": ["cls_token"]},
    "joined": {"pooling": ["max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]},
    "no-length": {"unlimited": True},
}


def variant(folder, *, pooling=("mean_tokens",), dense=(), unlimited=False):
    source = snapshot(MINILM)
    folder.mkdir(parents=True)
    for file in source.glob("*.*"):
        (folder / file.name).symlink_to(file.resolve())

    def write(name, value):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_text(json.dumps(value))

    modes = {f"pooling_mode_{mode}": mode in pooling for mode in ("mean_tokens", *pooling)}
    write("1_Pooling/config.json", {"word_embedding_dimension": 384, **modes})
    modules, width = [("Transformer", ""), ("Pooling", "1_Pooling")], 384
    for at, (size, activation, bias) in enumerate(dense, 2):
        shape = {"in_features": width, "out_features": size, "bias": bias, "activation_function": activation}
        write(f"{at}_Dense/config.json", shape)
        weights = {"linear.weight": np.sin(np.arange(size * width) ** 1.5).reshape(size, width) / 8}
        weights |= {"linear.bias": np.cos(np.arange(size)) / 8} if bias else {}
        save_file({k: v.astype("float32") for k, v in weights.items()}, folder / f"{at}_Dense/model.safetensors")
        modules.append(("Dense", f"{at}_Dense"))
        width = size
    listing = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(modules)
    ]
    write("modules.json", listing)
    if unlimited:
        write("sentence_bert_config.json", {})
        write(
            "tokenizer_config.json",
            json.loads((source / "tokenizer_config.json").read_text()) | {"model_max_length": 1e30},
        )
    return folder


def record():
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    scratch = Path(tempfile.mkdtemp())
    folders = {name: snapshot(name) for name in MODELS}
    folders |= {name: variant(scratch / name, **changes) for name, changes in VARIANTS.items()}
    found = {name: SentenceTransformer(str(folder)).encode(TEXTS) for name, folder in folders.items()}
    pairs = [(QUERY, document) for document in DOCUMENTS]
    found[RERANKER] = CrossEncoder(str(snapshot(RERANKER))).predict(pairs, activation_fn=torch.nn.Sigmoid())
    np.savez(RECORDED, **found)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    record()
