"""Makes an alias's adapter ready before its call waits for a worker, so that a bad one evicts nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from router.config import Model
from router.config.hub_names import HubName
from router.errors import ApiError
from router.models import adapters
from router.models.downloads import Downloads
from router.models.locate import Unusable
from router.models.names import Target
from router.models.registry import Registry
from workers.contract.adapters import BadAdapter, StillWritten, stamp, when_written


class AdapterFiles:
    def __init__(self, registry: Registry, downloads: Downloads, fetch: Callable[[Model], Awaitable[None]]) -> None:
        self._registry, self._downloads, self._fetch = registry, downloads, fetch
        self._fetches: dict[str, asyncio.Task[None]] = {}
        self._passed: dict[str, object] = {}  # for each alias, the files that were last found sound

    async def folder_of(self, target: Target) -> Path:
        """It downloads what is missing, of the adapter and of its model. Raises ApiError."""
        assert target.adapter is not None
        model, source = target.model, target.adapter
        try:
            adapters.check_entry(model, self._registry.located.get(model.name))
            if (folder := await asyncio.to_thread(adapters.folder_of, model, source)) is None:
                await asyncio.shield(self._download(model, source))
                folder = await asyncio.to_thread(adapters.folder_of, model, source)
            if folder is None:
                raise BadAdapter(f"{source} holds no adapter")
            if model.name not in self._registry.located:
                await asyncio.to_thread(when_written, folder, lambda: adapters.check(model, None, folder))
                await self._fetch(model)
            files = self._registry.located.get(model.name)
            seen = (folder, model.identity, files and files.weights)
            if self._passed.get(target.name) != (seen, await asyncio.to_thread(stamp, folder)):
                _, checked = await asyncio.to_thread(when_written, folder, lambda: adapters.check(model, files, folder))
                self._passed[target.name] = (seen, checked)
            return folder
        except (BadAdapter, Unusable, OSError) as error:
            status = 503 if isinstance(error, StillWritten) else 502
            raise ApiError(status, "bad_adapter", f"The adapter of {target.name!r} can't be used: {error}.") from None

    def cancel_fetches(self) -> None:
        for task in self._fetches.values():
            task.cancel()

    def _download(self, model: Model, repo_id: str) -> asyncio.Task[None]:
        """Or the one under way. It goes on if its callers leave."""
        if repo_id not in self._fetches:
            name = HubName.parse(repo_id)
            assert name
            task = self._fetches[repo_id] = asyncio.create_task(self._downloads.fetch_adapter(model, name))
            task.add_done_callback(lambda _: (self._fetches.pop(repo_id), task.cancelled() or task.exception()))
        return self._fetches[repo_id]
