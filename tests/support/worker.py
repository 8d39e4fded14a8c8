"""A built-in worker on its own, with the test in the router's place."""

import ctypes.util
import dataclasses
import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile

from workers.contract.protocol import LoadSpec, encode

OPENBLAS = ctypes.util.find_library("openblas") if sys.platform == "linux" else None


class DirectWorker:
    def __init__(self, env=None, lowest_descriptor=3):
        self.folder = tempfile.mkdtemp(prefix="worker-", dir="/tmp")  # short, for the socket's path
        self.socket_path = f"{self.folder}/s"
        self.control, theirs = socket.socketpair()
        self.control.settimeout(300)
        self.messages = (json.loads(line) for line in self.control.makefile("rb"))
        preload = {"LD_PRELOAD": OPENBLAS} if OPENBLAS else {}
        with theirs, socket.socket(fileno=fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, lowest_descriptor)) as theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "workers", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, **preload, **(env or {})},
            )

    def warm(self, *targets):
        self.control.sendall(encode("warm", targets=targets))
        return self.expect("warmed")

    def load(self, kind, path, **fields):
        spec = LoadSpec(**{"name": "model", "kind": kind, "path": str(path), "socket_path": self.socket_path, **fields})
        self.control.sendall(encode("load", spec=dataclasses.asdict(spec)))
        self.expect("ready")
        return self

    def send(self, op, **fields):
        self.control.sendall(encode(op, **fields))

    def expect(self, op):
        for message in self.messages:
            if message["op"] == op:
                return message
            if message["op"] == "failed":
                raise RuntimeError(message["message"])
        raise RuntimeError(f"the worker exited with {self.process.wait()} before saying {op}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.control.close()
        shutil.rmtree(self.folder)
