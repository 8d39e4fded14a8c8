"""Which adapters can run in their model's worker, and what is said of the others."""

import json

import mlx.core as mx
import pytest

from router.config import Config
from router.config.schema import Settings
from router.models import adapters
from router.models.locate import locate
from tests.support.adapters import for_mlx_lm
from tests.workers.engine import tiny
from tests.workers.engine.test_adapters import quantized

Q = "model.layers.0.self_attn.q_proj"
MLX = {"lora_parameters": {"rank": 2, "scale": 1.0}}
PEFT = {"peft_type": "LORA", "r": 2, "lora_alpha": 4}
FOR_MLX = {f"{Q}.lora_a": (128, 2), f"{Q}.lora_b": (2, 128)}
FOR_PEFT = {f"base_model.model.{Q}.lora_A.weight": (2, 128), f"base_model.model.{Q}.lora_B.weight": (128, 2)}


def renamed(shapes, old, new):
    return {name.replace(old, new): shape for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("base") / "m")


@pytest.fixture
def problem(base, tmp_path):
    def problem(model=base, **entry):
        entry = {"model": str(model), "aliases": {"tuned": {"adapter": str(tmp_path / "a")}}, **entry}
        found = Config(Settings(models={"base": entry})).models["base"]
        return next(adapters.problems(found, locate(found)), None)

    return problem


def write(folder, config, shapes):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    file = folder / ("adapter_model.safetensors" if "peft_type" in config else "adapters.safetensors")
    mx.save_safetensors(str(file), {name: mx.ones(shape, mx.bfloat16) for name, shape in shapes.items()})
    return file


@pytest.mark.parametrize(
    ("config", "shapes", "said"),
    [
        (MLX, FOR_MLX, None),
        (PEFT, FOR_PEFT, None),
        (PEFT, renamed(FOR_PEFT, "model.layers", "model.language_model.layers"), None),
        (MLX | {"fine_tune_type": "dora"}, FOR_MLX, '"options": {"adapter_path": "'),
        ({"fine_tune_type": "full"}, {f"{Q}.weight": (128, 128)}, "a full fine-tune"),
        (PEFT | {"use_dora": True}, FOR_PEFT, "merge_and_unload"),
        (PEFT | {"peft_type": "IA3"}, FOR_PEFT, "no LoRA"),
        (PEFT | {"init_lora_weights": "pissa_niter_4"}, FOR_PEFT, "the model's own weights"),
        (PEFT, FOR_PEFT | {"base_model.model.lm_head.weight": (128, 128)}, "'base_model.model.lm_head.weight'"),
        (MLX, renamed(FOR_MLX, Q, "model.embed_tokens"), "no LoRA of a plain linear language layer"),
        (MLX, renamed(FOR_MLX, "model.", "vision_tower."), "no LoRA of a plain linear language layer"),
        (MLX, renamed(FOR_MLX, "layers.0", "layers.2"), "has no layer layers.2.self_attn.q_proj"),
        (MLX, FOR_MLX | {f"{Q}.lora_a": (64, 2)}, "the widths (64, 128), and this one's (128, 128)"),
        (MLX, {f"{Q}.lora_a": (128, 2)}, "only one of the two"),
        (MLX, FOR_MLX | renamed(FOR_MLX, "model.", "language_model."), "two sets"),
        (MLX, {}, "no weights"),
        (PEFT | {"r": 4}, FOR_PEFT, "don't match the rank"),
        (PEFT | {"lora_alpha": "many"}, FOR_PEFT, "no LoRA's configuration"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_an_adapter_is_taken_whole_or_refused_with_the_cause(config, shapes, said, problem, tmp_path):
    write(tmp_path / "a", config, shapes)
    assert problem() is None if said is None else said in problem()


def test_files_that_are_missing_or_cut_are_named(problem, tmp_path):
    assert "is not a folder" in problem()
    file = write(tmp_path / "a", PEFT, FOR_PEFT)
    whole = file.read_bytes()
    for length in (0, 5, 50, len(whole) - 1):
        file.write_bytes(whole[:length])
        assert "adapter_model.safetensors is cut short" in problem()
    file.rename(file.with_suffix(".bin"))
    assert "safe_serialization" in problem()
    (tmp_path / "a/adapter_config.json").unlink()
    assert "lacks adapter_config.json" in problem()


def test_a_quantized_models_widths_are_those_before_packing(problem, base, tmp_path):
    model = quantized(base, tmp_path / "m")
    for_mlx_lm(tmp_path / "a", model)
    assert problem(model) is None
    write(tmp_path / "a", MLX, FOR_MLX | {f"{Q}.lora_a": (16, 2)})
    assert "this one's (128, 128)" in problem(model)


def test_an_adapter_path_that_is_built_into_the_model_admits_no_other(problem, tmp_path):
    write(tmp_path / "a", MLX, FOR_MLX)
    write(tmp_path / "dora", MLX | {"fine_tune_type": "dora"}, FOR_MLX)
    assert "can't be taken off" in problem(options={"adapter_path": str(tmp_path / "dora")})
