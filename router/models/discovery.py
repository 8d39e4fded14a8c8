"""Searching for models while the router runs. Each place has a thread of its own, since a disk may never answer."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable

from router.config import Config
from router.models import discover
from router.models.discover import Found, Place

log = logging.getLogger(__name__)

# A search that takes longer goes on by itself, and no listing waits for it again until it has ended.
PATIENCE_SECONDS = 2.0
_BATCH = 100
_POLL_SECONDS = 0.05


class Discovery:
    def __init__(self, config: Config, on_change: Callable[[], None], earlier: "Discovery | None" = None) -> None:
        """What `earlier` found stays until this one's first search has ended, so that a reload stops no worker."""
        places = discover.places(config) if config.discover is not None else []
        known = {search.place: search.found for search in earlier._searches} if earlier else {}
        self._searches: list[_Search] = [_Search(config, place, known.get(place, {}), on_change) for place in places]

    @property
    def found(self) -> list[Found]:
        return [each for search in self._searches for each in search.found.values()]

    def begin(self) -> None:
        for search in self._searches:
            search.request()

    async def refresh(self) -> None:
        """Returns once every place has been searched since this call, but for those that are slow."""
        if ends := [end for search in self._searches if (end := search.request())]:
            await asyncio.wait(ends, timeout=PATIENCE_SECONDS)

    async def finish_finding(self) -> None:
        """Wait for the searches that are still turning up new models. A first one may have many headers to read."""
        while any(search.is_finding for search in self._searches):
            await asyncio.sleep(_POLL_SECONDS)


class _Search:
    def __init__(self, config: Config, place: Place, known: dict[str, Found], on_change: Callable[[], None]) -> None:
        self.place, self._config, self._on_change = place, config, on_change
        self.found = {source: each.under(config) for source, each in known.items()}
        self._began: float | None = None
        self._next: asyncio.Future[None] | None = None
        self._last_find = -math.inf

    @property
    def is_finding(self) -> bool:
        return self._began is not None and time.monotonic() - self._last_find < PATIENCE_SECONDS

    def request(self) -> asyncio.Future[None] | None:
        """The end of a search that begins now, or after the one under way, which may have passed a new model."""
        end = self._next = self._next or asyncio.get_running_loop().create_future()
        if self._began is None:
            self._begin(end)
        elif time.monotonic() - self._began > PATIENCE_SECONDS:
            return None
        return end

    def _begin(self, end: asyncio.Future[None]) -> None:
        self._began, self._next = time.monotonic(), None
        # A daemon, unlike the loop's own threads, doesn't keep the router from exiting.
        threading.Thread(target=self._search, args=(dict(self.found), end), daemon=True).start()

    def _search(self, earlier: dict[str, Found], end: asyncio.Future[None]) -> None:
        def on_loop(callback: Callable[..., None], *arguments: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                end.get_loop().call_soon_threadsafe(callback, *arguments)

        found: dict[str, Found] = {}
        fresh = 0
        try:
            for each in discover.scan(self._config, self.place, earlier):
                found[each.source] = each
                if each.source not in earlier:
                    fresh, self._last_find = fresh + 1, time.monotonic()
                if fresh == _BATCH:
                    fresh = 0
                    on_loop(self._take, earlier | found)
        except Exception:
            log.exception("searching %s for models failed", self.place.folder)
            found = earlier | found
        on_loop(self._finish, found, end)

    def _take(self, found: dict[str, Found]) -> None:
        if found != self.found:
            self.found = found
            self._on_change()

    def _finish(self, found: dict[str, Found], end: asyncio.Future[None]) -> None:
        self._began = None
        end.set_result(None)
        self._take(found)
        if self._next:
            self._begin(self._next)
