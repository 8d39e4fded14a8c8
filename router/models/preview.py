"""What a hub model will be once it is here, read from its sketch. It asks the network nothing."""

import dataclasses
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from router.config import Model
from router.models import command, details, gguf, llama_cpp, quants, sketch, weights
from router.models.details import Details
from router.models.hub_listing import Listing, Order
from router.models.locate import Located, find, of_gguf, why_unusable
from router.models.sources import hub
from router.units import format_size


@dataclass(frozen=True)
class Preview:
    model: Model  # as it will run
    files: Located | None  # whose paths are the sketch's
    problem: str | None  # why it can't run here
    listing: Listing
    order: Order  # for the download
    size_bytes: int
    choice: str | None = None  # the quantization, if the name left that open

    def missing_bytes(self) -> int:
        names = self.listing.files_of(self.order.quant)
        return max(0, self.size_bytes - hub.fetched_bytes(self.order.repo_id, self.listing.commit, names))

    def why_no_disk(self) -> str | None:
        cache = hub.cache_folder()
        free_bytes = shutil.disk_usage(next(each for each in (cache, *cache.parents) if each.exists())).free
        if (missing_bytes := self.missing_bytes() - hub.part_bytes(self.order.repo_id)) <= free_bytes:
            return None
        problem = f"it needs {format_size(missing_bytes)} of disk, and {cache} has {format_size(free_bytes)} free"
        return f"{problem}. Delete a model with `mlx-swap rm`, or set HF_HOME to a larger disk"


def read(model: Model, parent: Path, fits: Callable[[Model, Located], bool]) -> Preview:
    """Of several quantizations it takes the first that fits, or else the smallest."""
    listing, order = sketch.read_listing(parent), Order.of(model)
    folder = sketch.folder_in(parent, order.repo_id)
    previews = []
    for stem in listing.quants or (None,):
        runs_as, files, problem = (
            (model, None, listing.closed) if listing.closed else _run(model, listing, folder, stem)
        )
        size_bytes = sum(listing.sizes[name] for name in listing.files_of(stem))
        choice = quants.shortest(listing.quants, stem) if stem and not order.quant else None
        problem = problem and problem.replace(str(folder), order.repo_id)
        own_order = dataclasses.replace(order, quant=stem)
        previews.append(Preview(runs_as, files, problem, listing, own_order, size_bytes, choice))
        if problem or (files and fits(runs_as, files)):
            return previews[-1]
    return min(previews, key=lambda each: each.size_bytes)


def _run(model: Model, listing: Listing, folder: Path, stem: str | None) -> tuple[Model, Located | None, str | None]:
    if stem is None:
        assert model.hub
        entry = model.entry.model_copy(update={"model": model.hub.repo_id, "command": None})
        found = find(dataclasses.replace(model, entry=entry, folder=folder))
        return model, found if isinstance(found, Located) else None, why_unusable(found)
    model = llama_cpp.as_command(model, folder / listing.files_of(stem)[0])
    paths, header = command.weights_named(model), gguf.read_shape(folder / listing.files_of(stem)[0])
    described = Details(
        format="gguf",
        family=header.architecture,
        parameter_count=listing.parameter_count,
        quantization=quants.label(stem).upper(),
        template=listing.template,
        sees_images=details.has_projector(model),
    )
    files = of_gguf(model, header, weights.weigh(paths), described)
    return model, files, llama_cpp.why_not(model) or command.missing_program(model) or files.damage
