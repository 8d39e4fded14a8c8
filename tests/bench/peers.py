"""Ollama, llama.cpp's router and mlx_lm.server, each on loopback, with its own folders and room for one model.

The models are `a` and `b`. From conda-forge, install the first two programs in separate environments: in one,
Ollama loads llama.cpp's libggml and crashes.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import httpx
import mlx.core as mx

from tests.bench.common import is_listening
from tests.support.gguf import smollm_gguf
from tests.support.router import free_port, wait_for
from tests.support.worker import OPENBLAS

CONTEXT_TOKENS = 8192
CLOSE = {"Connection": "close"}  # llama.cpp's router may drop a kept connection just as it is used again
_CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


def two_models(folder):
    """Ollama would serve identical files from one process, so the second differs in its last weight's lowest bit."""
    folder.mkdir(exist_ok=True)
    for name in "ab":
        shutil.copy(smollm_gguf(), folder / f"{name}.gguf")
    with (folder / "b.gguf").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        changed = file.read(1)[0] ^ 1
        file.seek(-4, os.SEEK_END)
        file.write(bytes([changed]))
    return folder


@contextlib.contextmanager
def _serving(command, port, env):
    """Its output is in server.log, in its home."""
    with (
        open(os.path.join(env["HOME"], "server.log"), "w") as log,
        subprocess.Popen(command, env=env, cwd=env["HOME"], start_new_session=True, stdout=log, stderr=log) as process,
    ):
        try:
            wait_for(lambda: is_listening(port))
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False, headers=CLOSE
            ) as client:
                yield client
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _environment(home):
    home.mkdir()
    return {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)}


@contextlib.contextmanager
def ollama(models, home, **variables):
    port = free_port()
    env = _environment(home) | {
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_MAX_LOADED_MODELS": "1",
        "OLLAMA_CONTEXT_LENGTH": str(CONTEXT_TOKENS),
        **variables,
    }
    with _serving(["ollama", "serve"], port, env) as client:
        for name in "ab":
            (home / "Modelfile").write_text(f'FROM {models / name}.gguf\nTEMPLATE """{_CHATML}"""\n')
            subprocess.run(["ollama", "create", name], cwd=home, env=env, capture_output=True, check=True)
        yield client


def ollama_store(home, modelfiles):
    """The folder in which `ollama create` has made a model of each name."""
    port = free_port()
    env = _environment(home) | {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with _serving(["ollama", "serve"], port, env):
        for name, text in modelfiles.items():
            (home / "Modelfile").write_text(text)
            subprocess.run(["ollama", "create", name], cwd=home, env=env, capture_output=True, check=True)
    return home / ".ollama/models"


def llama_router(models, home):
    port = free_port()
    flags = ["--offline", "--models-dir", str(models), "--models-max", "1", "--ctx-size", str(CONTEXT_TOKENS)]
    return _serving(["llama-server", "--host", "127.0.0.1", "--port", str(port), *flags], port, _environment(home))


def mlx_lm_server(model, home, **variables):
    """In float32 and with OpenBLAS, as the router's workers run on Linux."""
    port = free_port()
    env = _environment(home) | {"HF_HUB_OFFLINE": "1", **variables} | ({"LD_PRELOAD": OPENBLAS} if OPENBLAS else {})
    shutil.copytree(model, home / "a")
    if OPENBLAS:
        weights = {name: each.astype(mx.float32) for name, each in mx.load(str(model / "model.safetensors")).items()}
        mx.save_safetensors(str(home / "a/model.safetensors"), weights, metadata={"format": "mlx"})
    shutil.copytree(home / "a", home / "b", copy_function=os.link)
    return _serving([sys.executable, "-m", "mlx_lm.server", "--host", "127.0.0.1", "--port", str(port)], port, env)
