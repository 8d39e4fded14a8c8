import pytest

from tests.support.audio import tiny_soprano
from tests.support.models import WHISPER, snapshot
from tests.workers.audio.checkpoints import tiny_nemotron, tiny_orpheus
from tests.workers.audio.clients import serving


@pytest.fixture(scope="module")
def whisper():
    with serving("stt", snapshot(WHISPER), name="whisper", repo_id=WHISPER, float32=True) as served:
        yield served


@pytest.fixture(scope="session")
def nemotron_folder(tmp_path_factory):
    return tiny_nemotron(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def nemotron(nemotron_folder):
    with serving("stt", nemotron_folder, options={"max_audio_seconds": 60}) as served:
        yield served


@pytest.fixture(scope="session")
def soprano_folder(tmp_path_factory):
    return tiny_soprano(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def soprano(soprano_folder):
    with serving("tts", soprano_folder) as served:
        yield served


@pytest.fixture(scope="session")
def orpheus_files(tmp_path_factory):
    """Its folder, and the environment in which it finds its codec."""
    cache = tmp_path_factory.mktemp("cache")
    return tiny_orpheus(tmp_path_factory.mktemp("model"), cache), {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
