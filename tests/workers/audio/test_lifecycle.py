import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

from tests.support.audio import CLIP_WORDS, words
from tests.support.models import WHISPER, snapshot
from tests.support.worker import DirectWorker
from tests.workers.audio.checkpoints import qwen3_asr_with_repo_code
from tests.workers.audio.clients import clip_pcm, connect, error_of, serving, wait_until, wav

pytestmark = pytest.mark.slow

# Each would take far longer than any wait in these tests.
LONG_TEXT = "a\n" * 50_000
LONG_AUDIO = wav(clip_pcm() * 1000)


def is_resting(worker):
    process = psutil.Process(worker.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.5)
    return sum(process.cpu_times()[:2]) - before < 0.02


def test_a_warmed_spare_loads_and_answers_without_importing_or_calling_the_hub(capfd):
    path = snapshot(WHISPER)
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"PYTHONPROFILEIMPORTTIME": "1", "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        with DirectWorker(env) as worker:
            worker.warm(["stt", "whisper"])
            assert "transformers" in capfd.readouterr().err
            served = connect(worker.load("stt", path, repo_id=WHISPER, float32=True))
            assert words(served.upload("transcriptions").json()["text"]) == CLIP_WORDS
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    # A few small modules of the standard library and of PyAV are left; the libraries that are slow to import are not.
    imports = [line for line in capfd.readouterr().err.splitlines() if line.startswith("import time:")]
    assert [line for line in imports if any(name in line for name in ("transformers", "mlx", "hugging"))] == []


def test_a_transcription_reports_progress_and_stops_when_its_client_leaves():
    with serving("stt", snapshot(WHISPER), float32=True) as served:
        with socket.socket(socket.AF_UNIX) as client:
            request = served.http.build_request("POST", "/", files={"file": LONG_AUDIO})
            headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
            client.connect(served.worker.socket_path)
            client.sendall(f"POST /v1/audio/transcriptions HTTP/1.1\r\n{headers}\r\n".encode() + request.read())
            for _ in range(12):
                served.worker.expect("progress")
        wait_until(lambda: is_resting(served.worker) and not served.leftovers())
        assert words(served.upload("transcriptions").json()["text"]) == CLIP_WORDS


def test_speech_arrives_as_it_is_made_and_stops_when_its_client_leaves(soprano):
    with soprano.http.stream("POST", "/v1/audio/speech", json={"input": LONG_TEXT}) as response:
        assert next(response.iter_bytes())
    assert soprano.http.post("/v1/audio/speech", json={"input": "Next."}, timeout=20).status_code == 200
    wait_until(lambda: is_resting(soprano.worker))


def test_requests_at_once_each_get_their_own_answer(soprano):
    def length(lines):
        return len(soprano.speak(input="a\n" * lines, response_format="pcm").content)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(length, [3, 1, 2])) == [length(1) * lines for lines in [3, 1, 2]]


@pytest.mark.parametrize("stream_format", ["audio", "sse"])
def test_sigterm_in_mid_stream_exits_and_the_stream_does_not_end_cleanly(soprano_folder, stream_format):
    fields = {"input": LONG_TEXT, "stream_format": stream_format}
    with (
        serving("tts", soprano_folder) as served,
        served.http.stream("POST", "/v1/audio/speech", json=fields) as response,
    ):
        served.worker.process.terminate()
        assert served.worker.process.wait(timeout=20) == 0
        try:
            last_event = response.read().split(b"data: ")[-1]
        except httpx2.TransportError:
            last_event = b'{"error": "aborted"}'
        assert "error" in json.loads(last_event)


def test_sigterm_in_mid_transcription_exits_and_leaves_no_audio_behind():
    with serving("stt", snapshot(WHISPER), float32=True) as served, ThreadPoolExecutor() as pool:
        answer = pool.submit(served.upload, "transcriptions", LONG_AUDIO)
        for _ in range(4):
            served.worker.expect("progress")
        assert served.leftovers()
        served.worker.process.terminate()
        assert served.worker.process.wait(timeout=20) == 0
        assert answer.exception() or answer.result().status_code >= 500
        assert served.leftovers() == []


def test_a_failure_inside_the_model_is_a_500_and_the_worker_goes_on(soprano_folder):
    with serving("tts", soprano_folder, options={"temperature": "warm"}) as served:
        assert "TypeError" in error_of(served.speak(), 500)
        assert served.speak(temperature=0).status_code == 200


def test_a_repos_code_runs_only_if_the_registry_trusts_it(tmp_path):
    marker, env = tmp_path / "ran", {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    folder = qwen3_asr_with_repo_code(tmp_path / "qwen3_asr", marker)
    with pytest.raises(RuntimeError, match="trust_remote_code: true"), serving("stt", folder, env):
        pass
    assert not marker.exists()
    with serving("stt", folder, env, trust_remote_code=True, float32=True):
        assert marker.exists()
