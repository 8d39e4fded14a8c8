"""What a release makes public, observed by running it.

To record a release, unpack it into a folder and run `python -m tests.compatibility.survey FOLDER COMMIT`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import MINILM, SMOLLM, WHISPER, snapshot
from tests.support.router import Router, wait_for

HERE = Path(__file__).parent
ROUTES = [
    *(f"GET {path}" for path in ("/", "/health", "/metrics", "/ui", "/api/status", "/api/events", "/api/logs?model=a")),
    *(f"GET /v1/{path}" for path in ("models", "models/a", "audio/models", "audio/voices")),
    *(f"POST /v1/{path}" for path in ("chat/completions", "completions", "embeddings", "rerank", "images/generations")),
    *(f"POST /v1/{path}" for path in ("responses", "responses/input_tokens", "messages", "messages/count_tokens")),
    *(f"POST /v1/audio/{path}" for path in ("speech", "transcriptions", "translations", "separations")),
    *("GET /upstream/a/props", "POST /api/reload", "POST /v1/models?model_name=a", "DELETE /v1/models?model_name=a"),
    *(f"GET /api/{path}" for path in ("tags", "ps", "version")),
    *(f"POST /api/{path}" for path in ("chat", "generate", "embed", "embeddings", "show", "pull")),
    *("HEAD /", "POST /rerank", "DELETE /api/prompts"),
]
HUB_LINK = Path("/tmp/mlx-swap-compatibility-hub")  # a weight file's whole path is part of a fingerprint
# The precision is part of a fingerprint, and is stated so that the fingerprints are the same on every platform.
LEARNED_MODELS = {
    "whisper": {"model": WHISPER, "options": {"float32": "on"}},
    "chat": {"model": SMOLLM, "options": {"float32": "off", "max_tokens": 100}},
    "embed": {"model": MINILM, "options": {"float32": "off"}},
}

# Run by the release under study.
_IN_PYTHON = """
import json, subprocess, sys, typer
from router import cli

found = {"flags": [], "keys": []}
app = cli.app if hasattr(cli, "app") else cli.build_app()
for name, command in typer.main.get_command(app).commands.items():
    for flag in command.params:
        spellings = [word for word in flag.opts if word.startswith("-")] + ([f"${flag.envvar}"] if flag.envvar else [])
        found["flags"] += [name, *(f"{name} {word}" for word in spellings)]
schema = json.loads(subprocess.check_output([sys.executable, "-P", "-m", "router.config"]))
found["keys"] += [*schema["properties"], *(f"models.*.{key}" for key in schema["$defs"]["Entry"]["properties"])]
print(json.dumps(found))
"""


def fields_of(value, path=""):
    if isinstance(value, list):
        return {field for item in value for field in fields_of(item, f"{path}[]")}
    inner = value.items() if isinstance(value, dict) else ()
    return {path, *(field for key, item in inner for field in fields_of(item, f"{path}.{key}"))}


def public_names(router, env=None):
    command = [sys.executable, "-P", "-c", _IN_PYTHON]
    found = json.loads(subprocess.check_output(command, env=os.environ | (env or {})))
    router.start(env=env, models={"a": router.standin("a")})
    found["routes"] = []
    for route in ROUTES:
        method, path = route.split()
        with router.client.stream(method, path, json={"model": "a"} if method == "POST" else None) as answer:
            found["routes"].append(f"{route} {answer.status_code}")
    router.ask("a").raise_for_status()
    found["fields"] = fields_of(router.status(), "status") | fields_of(router.client.get("/v1/models").json(), "models")
    families = text_string_to_metric_families(router.client.get("/metrics").text)
    samples = [(family, sample) for family in families if "mlx_swap" in family.name for sample in family.samples]
    found["metrics"] = [f"{family.type} {sample.name}" for family, sample in samples]
    found["metrics"] += [f"{sample.name}{{{label}}}" for _, sample in samples for label in sample.labels]
    return {section: sorted(set(names)) for section, names in found.items()}


def learn(router, env=None):
    """Load each model once, from a hub cache whose files have a fixed path and time. Returns `learned.json`."""
    for entry in LEARNED_MODELS.values():
        source = snapshot(entry["model"])
        repo = router.folder / "hub" / source.parents[1].name
        shutil.copytree(source, repo / "snapshots/0", ignore=shutil.ignore_patterns("onnx", "openvino"))
        os.utime(repo / "snapshots/0/model.safetensors", (10**9, 10**9))
        (repo / "refs").mkdir()
        (repo / "refs/main").write_text("0")
    HUB_LINK.unlink(missing_ok=True)
    HUB_LINK.symlink_to(router.folder / "hub")
    env = {"HF_HUB_CACHE": str(HUB_LINK), **(env or {})}
    router.start(env=env, models=LEARNED_MODELS, max_resident_models=1, spare_workers=0)
    for name in LEARNED_MODELS:
        router.load(name).raise_for_status()
    router.stop()
    HUB_LINK.unlink()
    shutil.rmtree(router.folder / "hub")
    path = router.folder / "state/learned.json"
    wait_for(path.exists)
    return json.loads(path.read_text())


def _record(source, commit):
    (HERE / commit).mkdir(exist_ok=True)
    for example in Path(source, "config").glob("*.yaml"):
        shutil.copy(example, HERE / commit)
    for name, observe in (("public.json", public_names), ("learned.json", learn)):
        with tempfile.TemporaryDirectory() as folder, Router(folder) as router:
            (HERE / commit / name).write_text(json.dumps(observe(router, {"PYTHONPATH": source}), indent=1) + "\n")


if __name__ == "__main__":
    _record(*sys.argv[1:])
