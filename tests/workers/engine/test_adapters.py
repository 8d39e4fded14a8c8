"""Each row of a batch gets its own adapter, and answers as mlx-lm's own model with that adapter does."""

import json
import shutil
import time

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from tests.support.adapters import for_mlx_lm
from tests.support.router import wait_for
from tests.workers.engine.rig import Rig, prompt
from tests.workers.engine.seeing import scored, shown
from workers.runtime.errors import WorkerError

SORTS = [
    {"rank": 8},
    {"rank": 2, "layers": 1, "spread": 0.06},
    {"rank": 16, "keys": ["self_attn.q_proj", "self_attn.v_proj"]},
]


def upstream(folder, adapter, tokens, count=8):
    from mlx_lm import load
    from mlx_lm.generate import generate_step

    model, _ = load(str(folder), adapter_path=adapter and str(adapter))
    return [token for token, _ in generate_step(mx.array(tokens), model, max_tokens=count)]


def opened(rig, folder):
    return rig.engine.adapter(str(folder or ""), lambda: False)


def quantized(source, folder):
    from mlx_lm.utils import load_model

    model, config = load_model(shutil.copytree(source, folder))
    nn.quantize(model, 32, 4)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())), {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization": {"group_size": 32, "bits": 4}}))
    return folder


@pytest.mark.parametrize("kind", ["chat", "vlm"])
@pytest.mark.parametrize("shape", ["plain", "recurrent", "quantized"])
def test_adapters_of_other_ranks_and_layers_share_a_batch_with_the_base(kind, shape, checkpoint, tmp_path):
    model = quantized(checkpoint(), tmp_path / "m") if shape == "quantized" else checkpoint(shape)
    folders = [None, *(for_mlx_lm(tmp_path / str(seed), model, seed, **sort) for seed, sort in enumerate(SORTS))]
    expected = [upstream(model, folder, prompt(20), 12) for folder in folders]
    assert len(set(map(tuple, expected))) == 4
    with Rig(model, kind, prompt_cache_bytes=0) as rig:
        adapters = [opened(rig, folder) for folder in folders]
        assert [rig.ask(prompt(20), 12, adapter=each).tokens for each in adapters] == expected
        rows, decode = [], rig.engine._backend.decode
        rig.engine._backend.decode = lambda inputs, *rest: rows.append(len(inputs)) or decode(inputs, *rest)
        with rig.paused():
            answers = [rig.ask(prompt(20), 12 - at, adapter=each) for at, each in enumerate(adapters)]
        assert [answer.tokens for answer in answers] == [each[: 12 - at] for at, each in enumerate(expected)]
        assert max(rows) == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_an_adapter_on_a_vision_models_language_layers_answers_as_one_merged_into_them(name, seeing, tmp_path):
    merged, adapter = shutil.copytree(seeing(name), tmp_path / "merged"), tmp_path / "adapter"
    weights, loras = mx.load(str(seeing(name) / "model.safetensors")), {}
    for path in [each.removesuffix(".weight") for each in weights if each.startswith("language_model.model.layers")]:
        if "proj" in path.rpartition(".")[2]:
            outputs, inputs = weights[f"{path}.weight"].shape
            down, up = 0.1 * mx.random.normal((inputs, 2)), 0.1 * mx.random.normal((2, outputs))
            loras |= {f"{path}.lora_a": down, f"{path}.lora_b": up}
            weights[f"{path}.weight"] += 3 * (down @ up).T
    mx.save_safetensors(str(merged / "model.safetensors"), weights, {"format": "mlx"})
    adapter.mkdir()
    mx.save_safetensors(str(adapter / "adapters.safetensors"), loras)
    (adapter / "adapter_config.json").write_text('{"lora_parameters": {"rank": 2, "scale": 3}}')
    given, found = shown(name, prompt(3), 1, prompt(20, 1)), []
    for model, folders in [(merged, [None]), (seeing(name), [adapter, None])]:
        with Rig(model, "vlm") as rig:
            with rig.paused():
                answers = [rig.ask(given, alternatives=0, adapter=opened(rig, each)) for each in folders]
            found += [[number for pair in scored(answer) for number in pair] for answer in answers]
    assert found[0] == pytest.approx(found[1], abs=2e-3) != found[2]


def test_cached_prompts_belong_to_an_adapters_content(checkpoint, tmp_path):
    first, other = (for_mlx_lm(tmp_path / str(seed), checkpoint(), seed) for seed in range(2))
    folders = [first, None, other, shutil.copytree(first, tmp_path / "copy")]
    with Rig(checkpoint()) as rig:
        cached = [rig.ask(prompt(40), adapter=opened(rig, each)).last.cached_tokens for each in folders]
    assert cached == [0, 0, 0, 39]


@pytest.mark.parametrize("is_default", [False, True], ids=["alias", "adapter_path"])
def test_changed_files_serve_the_next_request_while_a_running_answer_keeps_the_old(is_default, checkpoint, tmp_path):
    folder = for_mlx_lm(tmp_path / "adapter", checkpoint())
    old = upstream(checkpoint(), folder, prompt(20), 20)
    with Rig(checkpoint(), adapter_path=str(folder) if is_default else None) as rig:

        def ask(*rest):
            return rig.ask(prompt(20), 20, *rest, adapter=opened(rig, None if is_default else folder))

        running = ask(lambda answer: len(answer.so_far) == 3 and answer.running.pause(True))
        wait_for(lambda: running.running.is_paused)
        for_mlx_lm(folder, checkpoint(), seed=1)
        assert ask().tokens == upstream(checkpoint(), folder, prompt(20), 20) != old
        running.running.pause(False)
        assert running.tokens == old


def test_an_aliass_adapter_takes_the_place_of_adapter_path(checkpoint, tmp_path):
    default, named = (for_mlx_lm(tmp_path / str(seed), checkpoint(), seed) for seed in range(2))
    with Rig(checkpoint(), adapter_path=str(default)) as rig:
        assert rig.ask(prompt(20), adapter=opened(rig, named)).tokens == upstream(checkpoint(), named, prompt(20))


def test_a_file_that_is_being_written_is_waited_for_and_holds_up_no_other_request(checkpoint, tmp_path, threads):
    file = for_mlx_lm(tmp_path / "adapter", checkpoint()) / "adapters.safetensors"
    whole, expected = file.read_bytes(), upstream(checkpoint(), file.parent, prompt(20))
    with Rig(checkpoint()) as rig, file.open("wb", buffering=0) as writing:
        opening, plain = threads.submit(opened, rig, file.parent), rig.ask(prompt(20))
        while len(plain.so_far) < 8 or writing.tell() < 30:
            writing.write(whole[writing.tell() :][:1])
            time.sleep(0.02)
        assert not opening.done()
        writing.write(whole[writing.tell() :])
        assert rig.ask(prompt(20), adapter=opening.result()).tokens == expected


def test_weights_that_are_not_numbers_are_refused(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.contract.adapters.DAMAGED_AFTER_SECONDS", 0)
    folder = for_mlx_lm(tmp_path / "adapter", checkpoint(), spread=float("inf"))
    with Rig(checkpoint()) as rig, pytest.raises(WorkerError, match="not numbers"):
        opened(rig, folder)
