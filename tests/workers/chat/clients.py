"""The official clients, pointed at one model."""

import contextlib
import json
import time
from dataclasses import dataclass

import anthropic
import httpx2
import openai
import psutil

from tests.support.worker import DirectWorker
from workers.contract.protocol import MODEL_HEADER

NAME = "the-model"


@dataclass
class Clients:
    http: httpx2.Client
    worker: DirectWorker

    @property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.http.base_url}/v1", api_key="none", http_client=self.http, max_retries=0)

    @property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.http.base_url, api_key="none", http_client=self.http, max_retries=0)

    def post(self, path, **body):
        return self.http.post(path, json={"model": NAME, **body})

    def chat(self, content, **fields):
        return self.post("/v1/chat/completions", messages=user(content), **fields)

    def say(self, content, **fields):
        response = self.chat(content, **fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["message"]["content"]


@contextlib.contextmanager
def connect(kind, path, **spec):
    """The one place that decides what the tests talk to."""
    with DirectWorker() as worker:
        worker.load(kind, path, **spec)
        transport = httpx2.HTTPTransport(uds=worker.socket_path)
        with httpx2.Client(transport=transport, base_url="http://w", headers={MODEL_HEADER: NAME}, timeout=120) as http:
            yield Clients(http, worker)


def user(content):
    return [{"role": "user", "content": content}]


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() >= {"message", "type", "code"}
    return error


def events_of(response):
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def goes_idle(worker, within_seconds=20):
    process = psutil.Process(worker.process.pid)
    deadline = time.monotonic() + within_seconds
    while time.monotonic() < deadline:
        if process.cpu_percent(interval=0.4) < 5:
            return True
    return False
