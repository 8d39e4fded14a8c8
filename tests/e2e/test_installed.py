"""The plain install, outside the checkout. It downloads every dependency, so it runs only with `-m install`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import main_job
from tests.support.audio import CLIP, CLIP_WORDS
from tests.support.models import MINILM, SMOLLM, WHISPER, snapshot
from tests.support.router import clean_environment, free_port

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_does_the_main_job_with_no_compiler_and_no_ffmpeg(router, environment, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", router.folder, ROOT], check=True)
        (requirement,) = router.folder.glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    pip = [environment / "python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "uninstall", "--yes", "mlx-swap"], check=True, cwd=router.folder)
    install = [*pip, "install", "--constraint", ROOT / "constraints.txt", requirement]
    subprocess.run(install, check=True, cwd=router.folder, env=os.environ | {"CC": "false", "CXX": "false"})

    snapshot(MINILM)
    models = main_job.models(router.folder) | {"embed": {"model": MINILM}}
    router.start(program=environment / "mlx-swap", env={"PATH": str(environment)}, max_resident_models=1, models=models)
    main_job.run(router)
    assert router.client.get("/ui").status_code == 200
    without_extra = router.client.post("/v1/embeddings", json={"model": "embed", "input": "hello"})
    assert "mlx-vlm==" in without_extra.json()["error"]["message"].partition(f"{environment}/python -m pip install ")[2]
    assert router.model("voice")["state"] == "ready"
    if source == "wheel":
        router.stop()
        walk_the_first_five_minutes(router, environment)


def walk_the_first_five_minutes(router, environment):
    (home := router.folder / "home").mkdir()
    env = {name: value for name, value in clean_environment().items() if not name.startswith(("XDG_", "PYTHON"))}
    env |= {"HOME": str(home), "HF_HOME": str(home / "hf"), "PATH": str(environment), "MLX_SWAP_PORT": str(free_port())}
    env.pop("HF_HUB_CACHE", None)

    (greedy := home / "greedy.yaml").write_text(
        json.dumps({"models": {"m": {"model": SMOLLM, "options": {"temp": 0}}}})
    )

    def mlx_swap(*arguments):
        command = [environment / "mlx-swap", *arguments]
        return subprocess.check_output(command, env=env, cwd=home, stdin=subprocess.DEVNULL, text=True)

    def on_disk():
        return [model["name"] for model in json.loads(mlx_swap("list", "--json"))["models"]]

    facts = json.loads(mlx_swap("show", f"https://huggingface.co/{SMOLLM}", "--json"))
    assert facts["fits"] and on_disk() == []
    assert "Paris" in mlx_swap("run", f"hf.co/{SMOLLM}", "What is the capital of France?", "-c", greedy)
    assert on_disk() == [SMOLLM]

    router.registry_path.unlink()
    router.start(program=environment / "mlx-swap", env=env)
    mlx_swap("pull", WHISPER)
    assert {card["id"] for card in router.client.get("/v1/models").json()["data"]} == {SMOLLM, WHISPER}
    assert CLIP_WORDS.split()[1] in mlx_swap("run", "whisper-tiny", CLIP, "--url", router.url).lower()
    router.load(SMOLLM)
    assert facts["memory_bytes"] == pytest.approx(router.model(SMOLLM)["memory_bytes"], rel=0.15)
    router.stop()

    mlx_swap("init")
    service = mlx_swap("service", "install", "--print")
    assert str(environment) in service and f"{home}/.config/mlx-swap/registry.yaml" in service
    mlx_swap("rm", WHISPER, "--yes")
    assert len(list((home / "hf/hub").glob("models--*"))) == 1
