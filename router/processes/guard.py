"""The guard: a process that outlives the router just long enough to stop its workers and delete its folders.

`python -m router.processes.guard TOKEN` reads one JSON list a line from the router:

    ["watch", PID, OWNER, GRACE_SECONDS]     ["unwatch", PID]     ["remove", FOLDER]

The pipe closes however the router ends. Processes that it was never told of are found by their mark, so there is no
moment at which one is unguarded.
"""

import json
import shutil
import signal
import sys
import time

DEFAULT_GRACE_SECONDS = 10.0
POLL_SECONDS = 0.05


def _main(token: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    roots: dict[int, tuple[str, float]] = {}
    folders: list[str] = []
    for line in sys.stdin:
        match json.loads(line) if line.endswith("\n") else None:
            case ["watch", pid, owner, grace_seconds]:
                roots[pid] = (owner, grace_seconds)
            case ["unwatch", pid]:
                roots.pop(pid, None)
            case ["remove", folder]:
                folders.append(folder)
    try:
        stop_all(token, roots)
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def stop_all(token: str, roots: dict[int, tuple[str, float]]) -> None:
    # Imported late, so that the guard stays small while it waits.
    from router.processes.trees import Trees, send_signal

    grace_seconds = dict(roots.values())
    began = time.monotonic()
    asked: set[int] = set()
    empty_scans = 0
    trees = Trees(token)
    # The second empty scan starts afresh, for a process that was between its fork and its exec during the first.
    while empty_scans < 2:
        for pid, (owner, _) in roots.items():
            trees.add(owner, pid)
        living = [(owner, each) for owner, tree in trees.living().items() for each in tree]
        for owner, member in living:
            if member.pid not in asked:
                send_signal([member], signal.SIGTERM, signal.SIGCONT)
                asked.add(member.pid)
            elif time.monotonic() - began >= grace_seconds.get(owner, DEFAULT_GRACE_SECONDS):
                send_signal([member], signal.SIGKILL)
        if not living:
            empty_scans, trees = empty_scans + 1, Trees(token)
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    _main(sys.argv[1])
