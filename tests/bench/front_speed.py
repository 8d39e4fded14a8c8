"""What a front costs, and what a second machine brings. The routers are on this machine, before stand-ins."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.bench.common import Row, quick_command, timed
from tests.bench.raw_client import small_requests
from tests.support.router import cluster, wait_for

REQUESTS = 500
CLIENTS, TURNS, TURN_SECONDS = 12, 5, 0.1


def registry(_):
    quick = {"command": quick_command("quick"), "memory": "50MB"}
    return {"models": {"quick": quick, "busy": quick | {"max_concurrency": 2}}}


def front_delay(router, rounds=15):
    with cluster(router.folder, registry) as front:
        wait_for(lambda: front.ask("quick") and front.sent_by_haproxy())
        sides = (front, *front.routers)

        def by_client(side):
            for _ in range(REQUESTS):
                side.ask("quick", messages=[{"role": "user", "content": "Hello"}]).raise_for_status()

        def by_socket(side):
            small_requests(side.port, REQUESTS, 1)

        for client, ask in (("httpx", by_client), ("a bare socket", by_socket)):
            measured = [[timed(ask, side) / REQUESTS * 1e6 for side in sides] for _ in range(rounds)]
            through, direct = (f"{median(column):.0f} µs" for column in zip(*measured, strict=True))
            ratio = median(first / second for first, second in measured)
            figures = through, f"direct, {direct}", f"{ratio:.2f} times", "at most 1.5", ratio <= 1.5
            yield Row(f"A short request through the front, from {client}", *figures)


def _conversations(side, seconds):
    """Each is a list of its turns' machines and ends. There are always CLIENTS under way."""
    until = time.monotonic() + seconds

    def converse(client):
        done = []
        for number in itertools.takewhile(lambda _: time.monotonic() < until, itertools.count()):
            messages, turns = [{"role": "user", "content": f"{until} {client} {number}"}], []
            for _ in range(TURNS):
                answer = side.ask("busy", messages=messages, sleep=TURN_SECONDS).raise_for_status()
                turns.append((answer.headers.get("X-Machine"), time.monotonic()))
                messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
            done.append(turns)
        return done

    with ThreadPoolExecutor(CLIENTS) as threads:
        return [each for done in threads.map(converse, range(CLIENTS)) for each in done], until


def front_replicas(router, seconds=30):
    def rate(side):
        """Over the last two thirds, by when a replica has been made."""
        conversations, until = _conversations(side, seconds)
        ends = [end for turns in conversations for _, end in turns]
        return sum(until - seconds * 2 / 3 < end <= until for end in ends) / (seconds * 2 / 3), conversations

    with cluster(router.folder, registry, registry) as front:
        (two, conversations), (one, _) = rate(front), rate(front.routers[0])
    figures = f"{two:.1f}", f"one, {one:.1f}", f"{two / one:.2f} times", "at least 1.8", two >= 1.8 * one
    yield Row("Requests a second from two saturated machines", *figures)
    stayed = [turn[0] == before[0] for turns in conversations for before, turn in itertools.pairwise(turns)]
    share = sum(stayed) / len(stayed)
    yield Row("Turns on the machine of the turn before", f"{share:.1%}", "", f"of {len(stayed)}", "95%", share >= 0.95)
