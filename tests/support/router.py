"""A real `mlx-swap serve` process, and ways to watch it from outside."""

import contextlib
import fnmatch
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

STANDIN = Path(__file__).with_name("standin.py")
MLX_SWAP = str(Path(sys.executable).with_name("mlx-swap"))
CHAT = "/v1/chat/completions"
# A shell prefix that does what setsid(1) does, which macOS lacks.
IN_OWN_SESSION = shlex.join([sys.executable, "-c", "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"])


def wait_for(condition, timeout=60, interval=0.02):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(interval)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def files_under(folder, pattern):
    """Unlike `rglob`, this bears with folders that are deleted while it looks."""
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in fnmatch.filter(names, pattern))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def standin_command(name, *flags):
    return [sys.executable, str(STANDIN), "--port", "${PORT}", "--name", name, *map(str, flags)]


def clean_environment():
    return {key: value for key, value in os.environ.items() if not key.startswith(("MLX_SWAP_", "MLX_AUDIO_"))}


class Router:
    """Its registry, log, state and stand-ins' events all live in `folder`."""

    host = "127.0.0.1"

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.registry_path = self.folder / "registry.yaml"
        self.log_path = self.folder / "router.log"
        self.events_path = self.folder / "events.jsonl"
        self.process = self.client = self.url = None

    def standin(self, name, *flags, **entry):
        """A registry entry for a stand-in that reports to `events`."""
        return {"command": standin_command(name, "--events", self.events_path, *flags), **entry}

    def write(self, **registry):
        # The machine's other work must not evict anything in a test that isn't about pressure.
        text = yaml.safe_dump({"memory_pressure_threshold": "off", **registry}, sort_keys=False)
        self.registry_path.write_text(text)

    def command(self, program):
        config = ["--config", str(self.registry_path)] if self.registry_path.exists() else []
        return [program, "serve", "--port", "0", *config]

    def start(self, *flags, env=None, key=None, program=MLX_SWAP, cwd=None, own_session=False, **registry):
        """With no registry keys, and no file written before, it runs without a registry."""
        if registry:
            self.write(**registry)
        self.env = {**clean_environment(), "MLX_SWAP_STATE_DIR": str(self.folder / "state"), **(env or {})}
        with self.log_path.open("w") as log:
            command = [*self.command(program), *map(str, flags)]
            self.process = subprocess.Popen(
                command, env=self.env, cwd=cwd or self.folder, stdout=log, stderr=log, start_new_session=own_session
            )
        found = wait_for(lambda: re.search(r"listening on \S+:(\d+)", self.log) or self.process.poll() is not None)
        assert found is not True, self.log
        self.port = int(found[1])
        self.url = f"http://{self.host}:{self.port}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None)
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False, limits=limits)
        return self

    def stop(self):
        """Two signals, so that a test's leftover stream doesn't hold it up. Nothing may be left."""
        if self.process is None:
            return
        if self.client:
            self.client.close()
        tree = self.tree()
        for number in (signal.SIGTERM, signal.SIGINT):
            self.process.send_signal(number)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self.process = None
        wait_for(lambda: not any(is_running(each.pid) for each in tree), 30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return self.log_path.read_text()

    def ask(self, model, **fields):
        return self.client.post(CHAT, json={"model": model, **fields})

    def stream(self, model, **fields):
        return self.client.stream("POST", CHAT, json={"model": model, **fields})

    def load(self, model):
        return self.client.post("/v1/models", params={"model_name": model})

    def unload(self, model, **params):
        return self.client.delete("/v1/models", params={"model_name": model, **params})

    def status(self):
        return self.client.get("/api/status").raise_for_status().json()

    def model(self, name):
        return next(each for each in self.status()["models"] if each["id"] == name)

    def wait_until(self, name, **expected):
        """Wait until the model's status has these values, and return it."""
        return wait_for(lambda: (model := self.model(name)) and expected.items() <= model.items() and model)

    def wait_for_pid(self, name):
        """A model is `loading` a moment before its process exists."""
        return wait_for(lambda: self.model(name)["pid"])

    def wait_for_spare(self):
        return wait_for(lambda: next((spare for spare in self.status()["spares"] if spare["warmed"]), None), 120, 0.1)

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        families = text_string_to_metric_families(self.client.get("/metrics").raise_for_status().text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"mlx_swap_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def events(self, event=None, name=None):
        lines = self.events_path.read_text().split("\n")[:-1] if self.events_path.exists() else []
        found = map(json.loads, lines)
        return [each for each in found if event in (None, each["event"]) and name in (None, each["name"])]

    def tree(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []


class Front(Router):
    """A real `mlx-swap front` process. `start` takes the routers' addresses and its flags."""

    def command(self, program):
        return [program, "front", "--port", "0"]

    def haproxy(self):
        return next(each for each in self.tree() if each.name() == "haproxy")

    def machines(self):
        return {machine["name"]: machine["state"] for machine in self.status()["machines"]}

    def sent_by_haproxy(self):
        return self.metric("front_requests_total", through="haproxy")


@contextlib.contextmanager
def cluster(folder, *registries, key=None):
    """A front before a router for each registry, which is a function of that router. `front.routers` has those."""
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        routers = [Router(folder / str(index)) for index in range(len(registries))]
        stack.callback(lambda: list(threads.map(Router.stop, routers)))

        def start(router, registry):
            router.start(key=key, **{"spare_workers": 0, "prefetch": "off"} | registry(router))
            router.name = router.url.removeprefix("http://")

        list(threads.map(start, routers, registries))
        front = stack.enter_context(Front(folder / "front"))
        front.routers = routers
        yield front.start(*(router.url for router in routers), *(["--api-key", key] if key else []), key=key)


def rss_bytes(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
