"""LoRA adapters with random weights, in mlx-lm's layout and in PEFT's.

`python -m tests.support.adapters`, with PyTorch and PEFT installed, renews what PEFT itself makes of the second.
"""

import json
import tempfile
import zlib
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from tests.support.models import SMOLLM, snapshot

RECORDED = Path(__file__).with_name("peft_reference.json")
PEFT_TEXT = "The keeper of the lighthouse counted the ships that passed, and wrote each name in a green book."


def _numbers(name, shape, spread):
    return np.random.default_rng(zlib.crc32(name.encode())).normal(0, spread, shape).astype(np.float32)


def for_mlx_lm(folder, model, seed=0, rank=8, layers=-1, keys=None, spread=0.02):
    """On the layers that mlx-lm's own trainer would choose."""
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    parameters = {"rank": rank, "scale": 20.0, "dropout": 0.0} | ({"keys": keys} if keys else {})
    loaded, _ = load_model(Path(model), lazy=True)
    loaded.freeze()
    linear_to_lora_layers(loaded, layers, parameters)
    trained = tree_flatten(loaded.trainable_parameters())
    weights = {name: mx.array(_numbers(f"{seed} {name}", array.shape, spread)) for name, array in trained}
    folder.mkdir(parents=True, exist_ok=True)
    config = {"fine_tune_type": "lora", "num_layers": layers, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    return folder


def for_peft(folder):
    """The one of SmolLM2 that PEFT was recorded with. Returns the log probabilities that it gave `PEFT_TEXT`."""
    recorded = json.loads(RECORDED.read_text())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(recorded["config"]))
    weights = {name: mx.array(_numbers(name, shape, 0.1)) for name, shape in recorded["shapes"].items()}
    mx.save_safetensors(str(folder / "adapter_model.safetensors"), weights)
    return recorded["logprobs"]


def _record():
    import peft
    import torch
    from safetensors.numpy import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def base():
        return AutoModelForCausalLM.from_pretrained(snapshot(SMOLLM), dtype=torch.float32)

    config = peft.LoraConfig(
        r=4,
        lora_alpha=8,
        use_rslora=True,
        target_modules=["q_proj", "v_proj", "down_proj"],
        layers_to_transform=[3, 20],
        rank_pattern={"v_proj": 2},
        alpha_pattern={r"layers\.20\.mlp\.down_proj": 3},
    )
    with tempfile.TemporaryDirectory() as folder:
        peft.get_peft_model(base(), config).save_pretrained(folder)
        saved = json.loads(Path(folder, "adapter_config.json").read_text()) | {"base_model_name_or_path": SMOLLM}
        shapes = {name: each.shape for name, each in load_file(Path(folder, "adapter_model.safetensors")).items()}
        RECORDED.write_text(json.dumps(recorded := {"config": saved, "shapes": shapes, "logprobs": []}))
        for_peft(Path(folder))
        tokens = AutoTokenizer.from_pretrained(snapshot(SMOLLM))(PEFT_TEXT, return_tensors="pt").input_ids
        logprobs = peft.PeftModel.from_pretrained(base(), folder)(tokens).logits[0, :-1].log_softmax(-1)
    recorded["logprobs"] = [round(each, 5) for each in logprobs.gather(1, tokens[0, 1:, None])[:, 0].tolist()]
    RECORDED.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    _record()
