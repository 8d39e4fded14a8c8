"""Gemma's answer is the same wherever the steps fall and whatever was cached, and an image makes no step long."""

import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from tests.workers.engine import tiny
from tests.workers.engine.rig import Rig, prompt
from tests.workers.engine.seeing import CONFIGS, IMAGE, TEXT, WINDOWED, build, scored, shown, upstream
from workers.text.engine.interface import Media, Prompt

pytestmark = pytest.mark.slow

GEMMA_3N = {
    "image_token_id": IMAGE,
    "vision_soft_tokens_per_image": 6,
    "vision_config": {"hidden_size": 8, "vocab_offset": 124, "vocab_size": 4},
    "audio_config": {"hidden_size": 8, "vocab_offset": 128, "vocab_size": 4},
    "text_config": TEXT
    | {
        "model_type": "gemma3n_text",
        "num_hidden_layers": 4,
        "intermediate_size": [128] * 4,
        "num_kv_shared_layers": 2,
        "layer_types": WINDOWED * 2,
        "sliding_window": 24,
        "vocab_size_per_layer_input": 124,
        "hidden_size_per_layer_input": 8,
        "activation_sparsity_pattern": [0.0] * 4,
        "laurel_rank": 8,
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "rope_local_base_freq": 10000.0,
        "final_logit_softcapping": 30.0,
    },
}


class Tower(nn.Module):
    """Gemma 3n's own encoders have one size, of a gigabyte."""

    def __init__(self, config):
        super().__init__()

    def __call__(self, pixels, **_):
        return pixels[:6, :8].reshape(1, 2, 3, 8)

    def sanitize(self, weights):
        return weights


@pytest.fixture
def gemma3n(seeing, tmp_path, monkeypatch):
    """The same weights for each kind."""
    for module in ("mlx_vlm.models.gemma3n", "mlx_vlm.models.gemma3n.gemma3n"):
        monkeypatch.setattr(f"{module}.VisionModel", Tower)
        monkeypatch.setattr(f"{module}.AudioModel", Tower)
    monkeypatch.setitem(CONFIGS, "gemma3n", GEMMA_3N)
    folders = {"vlm": build(tmp_path / "vlm", "gemma3n"), "chat": shutil.copytree(tmp_path / "vlm", tmp_path / "chat")}
    weights = mx.load(str(folders["vlm"] / "model.safetensors"))
    own = {name.replace("language_model.model.", "language_model."): array for name, array in weights.items()}
    mx.save_safetensors(str(folders["chat"] / "model.safetensors"), {f"model.{name}": own[name] for name in own})
    return folders


def answers(folder, kind, turns, **settings):
    with Rig(folder, kind, **settings) as rig:
        found = [
            (scored(answer), answer.last.cached_tokens) for answer in (rig.ask(each, alternatives=0) for each in turns)
        ]
    return np.array([tokens for tokens, _ in found]), [cached for _, cached in found]


def test_gemma_3n_gives_one_answer_on_both_kinds_with_and_without_its_cache(gemma3n):
    turns = [prompt(40), [*prompt(40), *prompt(30, 1)]]
    cold, _ = answers(gemma3n["chat"], "chat", turns, prompt_cache_bytes=0)
    for kind, folder in gemma3n.items():
        warm, cached = answers(folder, kind, turns, prefill_step_size=7)
        assert (warm, cached) == (pytest.approx(cold, abs=2e-3), [0, 39])


def test_gemma_3n_gives_one_answer_about_an_image(gemma3n):
    turns = [shown("gemma3n", prompt(9), 1, prompt(30, 1), *later) for later in ([], [prompt(9, 2)])]
    cold, _ = answers(gemma3n["vlm"], "vlm", turns, prompt_cache_bytes=0)
    warm, cached = answers(gemma3n["vlm"], "vlm", turns, prefill_step_size=7)
    assert (warm, cached) == (pytest.approx(cold, abs=2e-3), [0, 46])


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_only_an_images_own_tokens_are_read_in_one_step(name, seeing, tmp_path):
    folder = shutil.copytree(seeing(name), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["use_bidirectional_attention"] = "vision"
    (folder / "config.json").write_text(json.dumps(config))

    def typed(*parts):
        given = shown(name, *parts)
        types = {"mm_token_type_ids": mx.array([[int(token == IMAGE) for token in given.tokens]])}
        return Prompt(given.tokens, Media(given.media.inputs | types, given.media.digests))

    first = [prompt(2 * tiny.WINDOW), 1, prompt(40, 1)]
    with Rig(folder, "vlm", prefill_step_size=3) as rig:
        steps, read = [], rig.engine._backend.read
        rig.engine._backend.read = lambda jobs, stops: steps.append(stops[0] - jobs[0].position) or read(jobs, stops)
        for given, cached in [(typed(*first), 0), (typed(*first, 2, prompt(5, 2)), len(typed(*first).tokens) - 1)]:
            answer = rig.ask(given, alternatives=0)
            assert (scored(answer), answer.last.cached_tokens) == (upstream(folder, given), cached)
    assert 3 < max(steps) < 3 + 4
