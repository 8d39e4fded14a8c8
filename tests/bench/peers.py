"""Ollama and llama.cpp's router, each on loopback with folders of its own, and with room for one of two models.

The models, `a` and `b`, are both SmolLM2. From conda-forge, install the two programs in separate environments: in one,
Ollama loads llama.cpp's libggml and crashes.
"""

import contextlib
import os
import shutil
import signal
import subprocess

import httpx

from tests.bench.common import is_listening
from tests.support.gguf import smollm_gguf
from tests.support.router import free_port, wait_for

CONTEXT_TOKENS = 8192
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
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, start_new_session=True, **quiet) as process:
        try:
            wait_for(lambda: is_listening(port))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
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
def ollama(models, home):
    port = free_port()
    env = _environment(home) | {
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_MAX_LOADED_MODELS": "1",
        "OLLAMA_CONTEXT_LENGTH": str(CONTEXT_TOKENS),
    }
    with _serving(["ollama", "serve"], port, env) as client:
        for name in "ab":
            (home / "Modelfile").write_text(f'FROM {models / name}.gguf\nTEMPLATE """{_CHATML}"""\n')
            subprocess.run(["ollama", "create", name], cwd=home, env=env, capture_output=True, check=True)
        yield client


def llama_router(models, home):
    port = free_port()
    flags = ["--offline", "--models-dir", str(models), "--models-max", "1", "--ctx-size", str(CONTEXT_TOKENS)]
    return _serving(["llama-server", "--host", "127.0.0.1", "--port", str(port), *flags], port, _environment(home))
