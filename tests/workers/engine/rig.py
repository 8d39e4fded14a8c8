"""An engine in the test's own process, with the test in the place of both the chat API and the router."""

import json
import random
import socket
import threading
from contextlib import contextmanager

from tests.support.router import wait_for
from tests.workers.engine.tiny import VOCABULARY
from workers.contract.protocol import LoadSpec
from workers.runtime.host import Host
from workers.text import engine
from workers.text.engine.interface import Admitted, Ended, EngineSettings, Failed, Order, Prompt, Token


def prompt(length, seed=0):
    return random.Random(seed).choices(range(1, VOCABULARY - 8), k=length)


class Answer:
    def __init__(self, rig, order, on_event):
        self.events, self._on_event = [], on_event
        self._over, self._submitted = threading.Event(), threading.Event()
        self._log = rig.log
        self.running = rig.engine.submit(order, self._deliver)
        self._submitted.set()

    def _deliver(self, event):
        self._submitted.wait()  # `on_event` may need `running`
        self.events.append(event)
        self._log.append((self, event))
        self._on_event(self)
        if isinstance(event, Ended | Failed):
            self._over.set()

    @property
    def is_admitted(self):
        return Admitted() in self.events

    @property
    def so_far(self):
        return [event.id for event in self.events if isinstance(event, Token)]

    @property
    def last(self):
        assert self._over.wait(120)
        return self.events[-1]

    @property
    def tokens(self):
        if isinstance(self.last, Failed):
            raise self.last.error
        return self.so_far


class Rig:
    """`room_bytes` is what the router grants above the size at rest. Without it there is no budget."""

    def __init__(self, folder, kind="chat", store=None, store_bytes=2**30, room_bytes=None, float32=False, **settings):
        self._ours, theirs = socket.socketpair()
        self.host, self.messages, self.log = Host(theirs), [], []
        self._answering = threading.Lock()  # or an answer under the old limit could overtake one under the new
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        fields = {"prompt_store": store and str(store), "prompt_store_bytes": store_bytes, "float32": float32}
        spec = LoadSpec("model", kind, str(folder), str(folder.parent / "socket"), **fields)
        self.limit_bytes = self.most_bytes = None
        self.make_way = False
        self.engine = engine.load(spec, self.host, EngineSettings(**settings))
        if room_bytes is not None:
            assert self.ask(prompt(2), 2).tokens  # whatever a first answer imports is part of the size at rest
            self.host.receive("forget")
            self.save()  # its answer comes once the engine has let go of everything
            self.host.memory.loaded()
            self.resting_bytes = self.host.memory.held_bytes()
            self.host.memory.begin(self.resting_bytes)
            self.allow(room_bytes)
            self.host.post(self.engine._rest)
            self.save()

    def allow(self, room_bytes, most_room_bytes=None, make_way=False):
        with self._answering:
            self.limit_bytes, self.make_way = self.resting_bytes + room_bytes, make_way
            self.most_bytes = self.resting_bytes + (most_room_bytes or room_bytes)
            self._answer([{"serial": 0, "bytes": self.resting_bytes}, *self.said("want", "rest")][-1])

    def _answer(self, question):
        granted = min(max(question["bytes"], question.get("least_bytes", 0)), self.limit_bytes)
        make_way = self.make_way and question.get("waiting", 0) > 0
        self.host.memory.allow(question["serial"], granted, self.most_bytes, False, make_way)

    def _listen(self):
        for line in self._ours.makefile("rb"):
            with self._answering:
                self.messages.append(message := json.loads(line))
                if message["op"] in ("want", "rest"):
                    self._answer(message)

    def said(self, *ops):
        return [message for message in self.messages if message["op"] in ops]

    def ask(self, tokens, max_tokens=8, on_event=lambda answer: None, **fields):
        whole = tokens if isinstance(tokens, Prompt) else Prompt(tokens)
        return Answer(self, Order(whole, max_tokens, **{"end_tokens": frozenset(), **fields}), on_event)

    @contextmanager
    def paused(self):
        """A block in which orders pile up, so that the engine meets them all at once."""
        gate = threading.Event()
        self.host.post(gate.wait)
        try:
            yield
        finally:
            gate.set()

    def save(self, seconds=30):
        count = len(self.said("saved"))
        self.host.receive("save", seconds=seconds)
        return wait_for(lambda: self.said("saved")[count:])[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.host.stopping.set()
        self.host.post(lambda: None)
        self.engine._thread._thread.join(60)
        self._ours.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._ours.close()
        self.host._control.close()
