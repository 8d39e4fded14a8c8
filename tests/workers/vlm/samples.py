"""Media, and checkpoints that can look at it."""

import base64
import io
import json

import av
import mlx.core as mx
from mlx.utils import tree_flatten
from PIL import Image

from tests.support.models import SMOLVLM, snapshot


def png(color, size=(64, 64), mode="RGB"):
    file = io.BytesIO()
    Image.new(mode, size, color).save(file, "PNG")
    return file.getvalue()


def mp4(color):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=2, width=64, height=64)
        for _ in range(4):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 64), color))))
        container.mux(stream.encode())
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def smolvlm(folder, **changes):
    """The real model, set to look at an image once instead of 17 times. `changes` go into the JSON files they name."""
    changes = {"preprocessor_config": {"do_image_splitting": False}} | changes
    for file in snapshot(SMOLVLM).iterdir():
        if file.stem in changes:
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | changes[file.stem]))
        else:
            (folder / file.name).symlink_to(file)
    return folder


def tiny_smolvlm(folder):
    """SmolVLM's processor and model code on random weights, which answer in milliseconds."""
    from mlx_vlm.models import idefics3

    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    real = json.loads((snapshot(SMOLVLM) / "config.json").read_text())
    text = real["text_config"] | shape | {"num_key_value_heads": 2, "head_dim": 16}
    vision = real["vision_config"] | shape | {"image_size": 128}
    edge = {"longest_edge": 128}
    smolvlm(
        folder,
        config={"text_config": text, "vision_config": vision},
        preprocessor_config={"do_image_splitting": False, "size": edge, "max_image_size": edge},
        processor_config={"image_seq_len": 4},
    )
    parts = {
        "text_config": idefics3.TextConfig.from_dict(text),
        "vision_config": idefics3.VisionConfig.from_dict(vision),
    }
    mx.random.seed(0)
    config = idefics3.ModelConfig.from_dict(real | {"text_config": text, "vision_config": vision})
    vars(config).update(parts)
    (folder / "model.safetensors").unlink()
    weights = dict(tree_flatten(idefics3.Model(config).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata={"format": "mlx"})
    return folder
