"""Whatever would fail a load is found from the entry and the files, and whatever might work is let through."""

import json
import sys

import gguf
import numpy as np
import pytest

from router.config import Config
from router.config.schema import Entry, Settings
from router.models.llama_cpp import served
from router.models.locate import find, why_unusable
from tests.support.hub import fake_model, safetensors, whisper_conversion, write_files
from tests.support.tiny_gguf import write_gguf


@pytest.fixture
def cause(home):
    def cause(**entry):
        return why_unusable(find(served(Config(Settings(), home / "registry.yaml").model("name", Entry(**entry)))))

    return cause


def config(model_type, *classes, **more):
    return {"config.json": json.dumps({"model_type": model_type, "architectures": classes, **more}).encode()}


ADAPTER = {"a/adapter_config.json": b"{}", "a/adapters.safetensors": safetensors(bytes(8))}
BUILTIN = [
    ({"config.json": None}, {}, "lacks config.json"),
    ({"config.json": None}, {"kind": "chat"}, "lacks config.json"),
    ({"config.json": b'{"model_'}, {}, "not valid JSON"),
    ({"config.json": b"{}"}, {}, "has no model_type"),
    ({"tokenizer.json": None}, {}, "lacks a tokenizer"),
    ({"tokenizer.json": b'{"model": {"vo'}, {}, "tokenizer.json is cut short"),
    ({"tokenizer_config.json": b""}, {}, "tokenizer_config.json is cut short"),
    ({"model.safetensors": None, "w.safetensors": safetensors(b"")}, {}, "no model*.safetensors"),
    ({"model.safetensors": None, "pytorch_model.bin": b"x"}, {}, "MLX can't run pytorch_model.bin"),
    (config("novel", "NovelForCausalLM"), {}, "mlx-lm has no architecture 'novel'"),
    (config("novel", "NovelForConditionalGeneration", vision_config={}), {}, "mlx-vlm has no architecture 'novel'"),
    (config("novel", "NovelModel"), {}, "no built-in worker can run its architecture, 'novel'"),
    (config("novel"), {"kind": "tts"}, "can't run the architecture 'novel'"),
    (config("whisper"), {"kind": "chat"}, "Try `kind: stt`"),
    (config("novel", "NovelModel") | {"modules.json": b"[]"}, {}, "embedding worker can't run"),
    (config("novel", "NovelForCausalLM", model_file="n.py"), {}, "trust_remote_code"),
    (config("novel", "NovelForCausalLM", model_file="n.py") | {"n.py": b""}, {"trust_remote_code": True}, None),
    ({}, {"options": {"max_tokns": 5}}, "unknown option 'max_tokns'"),
    ({}, {"options": {"kv_bits": 7}}, "`kv_bits`"),
    ({}, {"options": {"float32": False, "openblas": False, "max_tokens": 5}}, None),
    ({}, {"options": {"adapter_path": "gone"}}, "gone, is not a folder"),
    ({"a/adapter_config.json": b"{}"}, {"options": {"adapter_path": "m/a"}}, "lacks adapters.safetensors"),
    (ADAPTER, {"options": {"adapter_path": "m/a"}}, None),
    (ADAPTER, {"options": {"draft_model": "m/a"}}, "lacks config.json"),
    (whisper_conversion(), {"options": {"max_audio_seconds": "long"}}, "`max_audio_seconds`"),
    (whisper_conversion() | {"model.safetensors": None, "weights.safetensors": None, "weights.npz": b"PK"}, {}, "npz"),
]


@pytest.mark.parametrize(
    ("changes", "entry", "expected"), BUILTIN, ids=[f"{n}-{row[2]}" for n, row in enumerate(BUILTIN)]
)
def test_a_built_in_models_fault_is_named(cause, home, changes, entry, expected):
    write_files(home / "m", {name: data for name, data in (fake_model() | changes).items() if data is not None})
    found = cause(model="./m", **entry)
    assert expected in found if expected else found is None


def test_an_entrys_fault_is_named_before_the_download(cause):
    assert "unknown option 'tmp'" in cause(model="acme/absent", kind="chat", options={"tmp": 1})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-m gone.gguf", "gone.gguf, which doesn't exist"),
        ("--model=~/gone.gguf", "gone.gguf, which doesn't exist"),
        ("--weights gone.safetensors", "gone.safetensors, which doesn't exist"),
        ("--model ./gone", "gone, which doesn't exist"),
        ("-m whole.gguf --mmproj gone.gguf", "gone.gguf, which doesn't exist"),
        ("gone.py", "gone.py, which doesn't exist"),
        ("-m cut.gguf", "cut.gguf is cut short by 100 B"),
        ("-m stub.gguf", "stub.gguf is cut short"),
        ("-m empty.gguf", "is not a gguf file"),
        ("-m part-00001-of-00002.gguf", "lacks part-00002-of-00002.gguf"),
        ("-m whole.gguf --alias other.gguf --prompt-cache new.bin", None),
        ("-m mlx_lm.server --model owner/name", None),
        ("-hf owner/name --hf-file remote.gguf", None),
        ("docker run -v /a:/models image -m /models/inside.gguf", None),
        ("--models-dir shelf -m kept.gguf", None),
        ("-m https://example.com/far.gguf", None),
    ],
)
def test_a_commands_fault_is_named(cause, home, arguments, expected):
    whole = write_gguf(home / "whole.gguf").read_bytes()
    files = {"cut.gguf": whole[:-100], "stub.gguf": whole[:1000], "empty.gguf": b"", "shelf/kept.gguf": whole}
    write_files(home, files | {"part-00001-of-00002.gguf": whole})
    found = cause(command=[sys.executable, *arguments.split()])
    assert expected in found if expected else found is None


def test_a_shell_script_may_find_a_relative_path_in_a_folder_of_its_own(cause, home):
    write_files(home, {"serve": b'#!/usr/bin/env bash\ncd /models && exec llama-server "$@"\n'})
    (home / "serve").chmod(0o755)
    assert cause(command=["./serve", "-m", "there.gguf"]) is None
    assert "doesn't exist" in cause(command=["./serve", "-m", "~/gone.gguf"])


@pytest.mark.parametrize("runner", ["/gone/venv/bin/python", "/bin/sh\r"])
def test_a_script_whose_interpreter_is_not_there_is_named(cause, home, runner):
    write_files(home, {"serve": f"#!{runner}\n".encode()})
    (home / "serve").chmod(0o755)
    assert f"a script for {runner!r}" in cause(command=["./serve"])


def test_a_gguf_model_says_what_to_install_or_correct(cause, home):
    write_gguf(home / "m/a.gguf")
    write_files(home, {"page.gguf": b"<!DOCTYPE html>"})
    assert cause(model="m/a.gguf") is None and cause(model="./m") is None
    assert "is not a gguf file" in cause(model="page.gguf") and "doesn't exist" in cause(model="m/gone.gguf")
    assert "Did you mean 'context_length'?" in cause(model="./m", options={"context": 5})
    assert "Install llama.cpp" in cause(model="./m", env={"PATH": str(home)})


@pytest.mark.parametrize("is_vocabulary", [False, True])
def test_a_gguf_file_of_an_image_model_or_a_bare_vocabulary_is_refused(cause, home, is_vocabulary):
    writer = gguf.GGUFWriter(home / "other.gguf", "llama" if is_vocabulary else "flux")
    if is_vocabulary:
        writer.add_tokenizer_model("gpt2")
    else:
        writer.add_tensor("img_in.weight", np.zeros((32, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert "is no language model" in cause(model="other.gguf")
    assert cause(command=[sys.executable, "--model", "other.gguf"]) is None
