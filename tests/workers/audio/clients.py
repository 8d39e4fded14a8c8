"""Starting an audio worker and talking to it, and making and reading audio files."""

import io
import json
import os
import time
import wave
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import av
import httpx2
import numpy as np
import openai
from websockets.sync.client import unix_connect

from tests.support.audio import CLIP
from tests.support.worker import DirectWorker

RATE = 16_000


@dataclass
class Served:
    worker: DirectWorker
    http: httpx2.Client
    openai: openai.OpenAI

    def socket(self, path, **options):
        return unix_connect(self.worker.socket_path, f"ws://worker{path}", **options)

    def upload(self, route, audio=None, **fields):
        file = ("audio", CLIP.read_bytes() if audio is None else audio)
        return self.http.post(f"/v1/audio/{route}", files={"file": file}, data=fields)

    def speak(self, **fields):
        return self.http.post("/v1/audio/speech", json={"input": "Hello.", **fields})

    def leftovers(self):
        """`os.walk` skips a folder that vanishes under it, where `rglob` would raise."""
        return [name for top, _, names in os.walk(self.worker.folder) for name in names if Path(top, name).is_file()]


def connect(worker):
    """The one place that decides where the tests' HTTP requests go."""
    transport = httpx2.HTTPTransport(uds=worker.socket_path)
    http = httpx2.Client(transport=transport, base_url="http://worker", timeout=300)
    return Served(
        worker, http, openai.OpenAI(base_url="http://worker/v1", api_key="-", http_client=http, max_retries=0)
    )


@contextmanager
def serving(kind, path, env=None, **spec):
    with DirectWorker(env) as worker:
        served = connect(worker.load(kind, path, **spec))
        with served.http:
            yield served


def error_of(response, status):
    """The message of an error response, once its status and shape are checked."""
    assert response.status_code == status, response.text[:500]
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "code"}
    return error["message"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def receive_until(socket, is_last):
    """Messages up to the one that `is_last` accepts. The router's markers stay strings."""
    messages = []
    while not messages or not is_last(messages[-1]):
        text = socket.recv(timeout=120)
        messages.append(text if text.startswith("\x00") else json.loads(text))
    return messages


def clip_pcm(rate=RATE):
    return decoded(CLIP.read_bytes(), rate).tobytes()


def silence(seconds, rate=RATE):
    return bytes(2 * int(seconds * rate))


def wav(pcm, rate=RATE, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((channels, 2, rate, 0, "NONE", ""))
        output.writeframes(pcm)
    return file.getvalue()


def transcoded(audio, container, codec, rate, layout):
    file = io.BytesIO()
    with av.open(io.BytesIO(audio)) as source, av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        for frame in [*source.decode(audio=0), None]:
            output.mux(stream.encode(frame))
    return file.getvalue()


def decoded(audio, rate):
    resampler = av.AudioResampler("s16", "mono", rate)
    with av.open(io.BytesIO(audio)) as container:
        frames = [converted for frame in [*container.decode(audio=0), None] for converted in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])
