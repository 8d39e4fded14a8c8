"""What each release made public, and what users stored with it. Each folder here was recorded from one release."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from router.config import Sources, load
from tests.compatibility import survey
from tests.support.router import Router

RELEASES = sorted(path.parent for path in survey.HERE.glob("*/public.json"))
REGISTRIES = [path for release in RELEASES for path in sorted(release.glob("*.yaml"))]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    with Router(tmp_path_factory.mktemp("router")) as router:
        return survey.public_names(router)


@each_release
@pytest.mark.parametrize("section", ["flags", "keys", "routes", "fields", "metrics"])
def test_every_public_name_is_still_there(today, release, section):
    released = json.loads((release / "public.json").read_text())[section]
    assert released
    assert not set(released) - set(today[section])


@pytest.mark.parametrize("path", REGISTRIES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_example_registry_still_loads_whole(path):
    written = yaml.safe_load(path.read_text())["models"]
    config = load(Sources(path, environ={"HOME": "/home/you", "HOME_KEY": "sk-home"}))
    assert list(config.models) == list(written)
    for name, entry in written.items():
        assert list(config.models[name].entry.aliases) == list(entry.get("aliases", ()))
        assert config.models[name].entry.model == entry.get("model")


def test_python_m_router_is_the_command():
    assert subprocess.check_output([sys.executable, "-m", "router", "--version"]).startswith(b"mlx-swap ")


@pytest.mark.slow
@each_release
def test_sizes_learned_by_a_release_are_kept_and_added_to(router, release):
    (router.folder / "state").mkdir()
    released = json.loads(shutil.copy(release / "learned.json", router.folder / "state/learned.json").read_text())
    learned = survey.learn(router)
    assert learned["models"].keys() == released["models"].keys()
    for fingerprint, model in released["models"].items():
        earlier, _ = learned["models"][fingerprint]["runs"]
        assert model["runs"][0].items() <= earlier.items()
