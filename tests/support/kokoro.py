"""Kokoro's real weights as an mlx-audio folder, built from the ONNX export and kept between runs.

The voices come from kokoro-js, the npm package of the model's makers. The export has PyTorch's names for some weights,
and the rest are found by the graph's nodes that use them.
"""

import json
import subprocess
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import platformdirs

REPO = "onnx-community/Kokoro-82M-v1.0-ONNX"
VOICES_PACKAGE = "kokoro-js@1.2.1"
VOICES = ["af_alloy", "af_heart", "af_nova", "am_adam", "bm_george", "ef_dora"]

CONFIG = {
    "model_type": "kokoro",
    "dim_in": 64,
    "dropout": 0.2,
    "hidden_dim": 512,
    "max_conv_dim": 512,
    "max_dur": 50,
    "multispeaker": True,
    "n_layer": 3,
    "n_mels": 80,
    "n_token": 178,
    "style_dim": 128,
    "text_encoder_kernel_size": 5,
    "istftnet": {
        "upsample_kernel_sizes": [20, 12],
        "upsample_rates": [10, 6],
        "gen_istft_hop_size": 5,
        "gen_istft_n_fft": 20,
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
        "resblock_kernel_sizes": [3, 7, 11],
        "upsample_initial_channel": 512,
    },
    "plbert": {
        "hidden_size": 768,
        "num_attention_heads": 12,
        "intermediate_size": 2048,
        "max_position_embeddings": 512,
        "num_hidden_layers": 12,
        "dropout": 0.1,
    },
}


def real_kokoro(npm):
    """The model's folder. `npm` is the program's path, from the `program` fixture."""
    folder = platformdirs.user_cache_path("mlx-swap-tests", ensure_exists=True) / "Kokoro-82M"
    if not folder.exists():
        # It is built aside and then renamed, so that an interrupted build is never taken for a whole one.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            built = Path(scratch, "model")
            _write_voices(npm, Path(scratch), built / "voices")
            _write_model(built)
            if not folder.exists():
                built.rename(folder)
    return folder


def _write_voices(npm, scratch, folder):
    from safetensors.numpy import save_file

    folder.mkdir(parents=True)
    subprocess.run([npm, "pack", "--silent", VOICES_PACKAGE], cwd=scratch, check=True, stdout=subprocess.DEVNULL)
    with tarfile.open(next(scratch.glob("*.tgz"))) as package:
        for name in VOICES:
            styles = np.frombuffer(package.extractfile(f"package/voices/{name}.bin").read(), "<f4")
            save_file({"voice": styles.reshape(-1, 1, 256)}, folder / f"{name}.safetensors")


def _write_model(folder):
    import onnx
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import save_file

    graph = onnx.load(hf_hub_download(REPO, "onnx/model.onnx")).graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = {name: np.ascontiguousarray(value) for name, value in _weights(graph.node, values)}
    save_file(weights, folder / "model.safetensors")
    vocabulary = json.loads(Path(hf_hub_download(REPO, "tokenizer.json")).read_text())["model"]["vocab"]
    phonemes = {phoneme: index for phoneme, index in vocabulary.items() if index}
    (folder / "config.json").write_text(json.dumps({**CONFIG, "vocab": phonemes}))


def _weights(nodes, values):
    named = {
        name: name.partition(".")[2]
        for name in values
        if name.startswith(("encoder.", "decoder.")) and ".stft." not in name
    }
    yield from ((own, values[name]) for name, own in named.items())
    made_by = {output: node for node in nodes for output in node.output}
    for node in nodes:
        bias = next((named[name] for name in node.input if named.get(name, "").endswith(".bias")), "")
        stem = bias.removesuffix("bias")
        if node.op_type in ("Conv", "ConvTranspose") and bias and node.input[1] not in named:
            yield from _unfolded(stem, values[node.input[1]])
        elif node.op_type == "Conv" and len(node.input) == 2 and node.input[1] in values and "conv1x1" in node.name:
            yield from _unfolded(_stem(node, "decoder"), values[node.input[1]])
        elif node.op_type == "Add" and bias:
            for source in map(made_by.get, node.input):
                if source and source.op_type == "MatMul":
                    yield f"{stem}weight", values[source.input[1]].T
        elif node.op_type == "LSTM":
            yield from _lstm(_stem(node, ("predictor", "text_encoder")), *(values[name] for name in node.input[1:4]))
    # The export leaves out BERT's pooler, whose output nothing reads.
    yield "bert.pooler.weight", np.zeros((768, 768), "f")
    yield "bert.pooler.bias", np.zeros(768, "f")


def _stem(node, own_parts):
    """A node's module. Those that are in none of `own_parts` belong to the predictor."""
    stem = node.name.strip("/").replace("/", ".").partition(".")[2].removesuffix(node.op_type)
    return stem if stem.startswith(own_parts) else f"predictor.{stem}"


def _unfolded(stem, weight):
    """The export has multiplied the two parts of each weight norm together."""
    yield f"{stem}weight_v", weight
    yield f"{stem}weight_g", np.sqrt((weight**2).sum((1, 2), keepdims=True))


def _lstm(stem, inputs, states, biases):
    for side, suffix in enumerate(("", "_reverse")):
        parts = [inputs[side], states[side], *np.split(biases[side], 2)]
        for name, value in zip(["weight_ih", "weight_hh", "bias_ih", "bias_hh"], parts, strict=True):
            # ONNX and PyTorch put the four gates in different orders.
            enter, output, forget, cell = np.split(value, 4)
            yield f"{stem}{name}_l0{suffix}", np.concatenate([enter, forget, cell, output])
