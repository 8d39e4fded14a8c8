"""The guard: a process that outlives the router just long enough to stop its workers.

`python -m router.processes.guard TOKEN FOLDER` reads lines from the router, `PID OWNER GRACE_SECONDS` for a worker and
`PID` alone once it has gone. The pipe closes however the router ends. Workers that it was never told of are found by
their mark, so there is no moment at which one is unguarded.
"""

import shutil
import signal
import sys
import time

DEFAULT_GRACE_SECONDS = 10.0
POLL_SECONDS = 0.05


def _main(token: str, folder: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    workers: dict[int, list[str]] = {}
    for line in sys.stdin:
        pid, *details = line.split()
        if details:
            workers[int(pid)] = details
        else:
            workers.pop(int(pid), None)
    _stop_all(token, workers)
    shutil.rmtree(folder, ignore_errors=True)


def _stop_all(token: str, workers: dict[int, list[str]]) -> None:
    from router.processes.trees import Trees, is_alive, send_signal

    grace_seconds = {owner: float(grace) for owner, grace in workers.values()}
    began = time.monotonic()
    asked: set[int] = set()
    empty_scans = 0
    trees = Trees(token)
    # The second empty scan starts afresh, for a worker that was between its fork and its exec during the first.
    while empty_scans < 2:
        for pid, (owner, _) in workers.items():
            trees.add(owner, pid)
        living = [(owner, each) for owner, tree in trees.scan().items() for each in tree if is_alive(each)]
        for owner, process in living:
            if time.monotonic() - began >= grace_seconds.get(owner, DEFAULT_GRACE_SECONDS) and process.pid in asked:
                send_signal([process], signal.SIGKILL)
            elif process.pid not in asked:
                send_signal([process], signal.SIGTERM, signal.SIGCONT)
                asked.add(process.pid)
        if not living:
            empty_scans, trees = empty_scans + 1, Trees(token)
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    _main(*sys.argv[1:])
