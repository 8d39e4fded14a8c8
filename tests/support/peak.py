"""The most memory that some processes held together, as the operating system saw it."""

import threading

from router.memory import meter

INTERVAL_SECONDS = 0.02


def held_bytes(*pids):
    return sum(meter().process_bytes(pid) or 0 for pid in pids)


class Peak:
    """`with Peak(pid, ...) as peak:` samples their sum every 20 ms. Afterwards, `peak.bytes` is the largest."""

    def __init__(self, *pids):
        self._pids, self._done = pids, threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self.bytes = 0

    def _sample(self):
        while True:
            self.bytes = max(self.bytes, held_bytes(*self._pids))
            if self._done.wait(INTERVAL_SECONDS):
                return

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
