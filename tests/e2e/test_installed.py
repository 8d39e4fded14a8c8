"""The plain install, outside the checkout. It downloads every dependency, so it runs only with `-m install`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import main_job
from tests.support.models import MINILM, snapshot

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
    assert "[vlm]" in without_extra.json()["error"]["message"]
    assert router.model("voice")["state"] == "ready"
