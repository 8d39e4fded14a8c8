import base64
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.audio import CLIP
from tests.workers.audio.clients import error_of, serving, wait_until

pytestmark = pytest.mark.slow

WORDS = {"ref_text": "The weather is nice."}
both_fields = pytest.mark.parametrize("field", ["ref_audio", "voice"])


@pytest.fixture(scope="module")
def allowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowed").resolve()
    shutil.copy(CLIP, folder / "voice.wav")
    shutil.copy(CLIP, folder.parent / "private.wav")
    (folder / "link.wav").symlink_to(folder.parent / "private.wav")
    (folder / "list.wav").write_text(f"ffconcat version 1.0\nfile '{folder.parent}/private.wav'\n")
    os.mkfifo(folder / "pipe.wav")
    return folder


@pytest.fixture(scope="module")
def guarded(orpheus_files, allowed):
    with serving("tts", *orpheus_files, options=WORDS, allow_paths=[str(allowed)]) as served:
        yield served


@pytest.fixture
def site(allowed):
    """A web server for the allowed folder, and the paths that it was asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=allowed)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@both_fields
def test_a_file_in_an_allowed_folder_is_read(guarded, allowed, field):
    assert guarded.speak(**{field: f"{allowed}/voice.wav"}).status_code == 200
    wait_until(lambda: not guarded.leftovers())


@both_fields
@pytest.mark.parametrize("name", ["../private.wav", "../absent.wav", "link.wav", "../voice.safetensors"])
def test_a_file_outside_is_forbidden_whether_or_not_it_exists(guarded, allowed, field, name):
    assert "allow_paths" in error_of(guarded.speak(**{field: f"{allowed}/{name}"}), 403)


@pytest.mark.parametrize("voice", ["voice.safetensors", "speaker.json", "../../elsewhere", "a\x00/b"])
def test_a_voice_that_a_model_would_take_for_a_path_is_checked_as_one(guarded, voice):
    assert error_of(guarded.speak(voice=voice), 403)


@both_fields
@pytest.mark.parametrize("name", ["absent.wav", "pipe.wav", "list.wav", "x" * 300])
def test_an_allowed_path_must_lead_to_real_audio(guarded, allowed, field, name):
    assert error_of(guarded.speak(**{field: f"{allowed}/{name}"}), 400)


def test_a_data_url_needs_no_permission_and_may_be_broken_into_lines(guarded):
    url = "data:audio/wav;base64," + base64.encodebytes(CLIP.read_bytes()).decode()
    assert guarded.speak(ref_audio=url).status_code == 200
    assert "base64" in error_of(guarded.speak(ref_audio="data:audio/wav;base64,!"), 400)


@both_fields
def test_a_url_is_not_fetched_by_default(guarded, site, field):
    address, asked = site
    assert "allow_remote_media" in error_of(guarded.speak(**{field: f"{address}/voice.wav"}), 403)
    assert asked == []


def test_allow_remote_media_lets_http_urls_be_fetched_and_no_others(orpheus_files, allowed, site):
    address, asked = site
    with serving("tts", *orpheus_files, options=WORDS, allow_paths=[], allow_remote_media=True) as served:
        assert served.speak(ref_audio=f"{address}/voice.wav").status_code == 200
        assert asked == ["/voice.wav"]
        assert "404" in error_of(served.speak(ref_audio=f"{address}/absent.wav"), 400)
        assert "Only http" in error_of(served.speak(ref_audio=f"{address.replace('http', 'ftp')}/voice.wav"), 400)
        assert "allow_paths" in error_of(served.speak(ref_audio=f"file://{allowed}/voice.wav"), 403)
