import base64
import io
import shutil
import wave

import pytest

from tests.support.models import snapshot
from tests.workers.audio.checkpoints import TEXT_ENCODER, tiny_sam_audio
from tests.workers.audio.clients import clip_pcm, error_of, serving, wav

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    snapshot(TEXT_ENCODER)
    return tiny_sam_audio(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def sam(folder):
    with serving("separation", folder, options={"chunk_seconds": 1, "overlap_seconds": 0.24}) as served:
        yield served


def tracks(served, seconds=0.5, **fields):
    response = served.upload("separations", wav(clip_pcm()[: int(seconds * 32_000)]), **{"steps": "2", **fields})
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("seconds", [0.5, 2])
def test_both_tracks_are_wav_files_as_long_as_the_input(sam, seconds):
    answer = tracks(sam, seconds, model="other/model", method="euler")
    assert answer["sample_rate"] == 8000
    for name in ("target", "residual"):
        with wave.open(io.BytesIO(base64.b64decode(answer[name]))) as file:
            assert (file.getframerate(), file.getnframes()) == (8000, seconds * 8000)


def test_the_description_reaches_the_model(sam):
    assert tracks(sam) == tracks(sam, description="speech") != tracks(sam, description="a barking dog")


@pytest.mark.parametrize("field", [{"steps": "0"}, {"method": "guess"}], ids=str)
def test_a_bad_field_is_named(sam, field):
    assert next(iter(field)) in error_of(sam.upload("separations", **field), 400)


def test_a_checkpoint_without_weights_does_not_load(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    with pytest.raises(RuntimeError, match="Weights not found"), serving("separation", tmp_path):
        pass


def test_another_kind_of_model_does_not_load(soprano_folder):
    with pytest.raises(RuntimeError, match="needs a SAM-Audio model"), serving("separation", soprano_folder):
        pass
