"""Whether a model serves a route, so that nothing is loaded or evicted for a request that its worker would refuse."""

from router.config import Model
from router.errors import ApiError
from router.models import llama_cpp
from router.models.locate import Located
from router.models.names import kinds_serving
from workers.contract import backends
from workers.contract.kinds import KINDS


def kind_for(model: Model, files: Located | None, route: str) -> str | None:
    """The kind that the model must become for this route, or None if it serves it as it is. Raises ApiError."""
    kind = (files.kind if files else None) or model.entry.kind
    fitting = kinds_serving(route) if model.builtin or llama_cpp.is_served(model) else []
    if not model.builtin:
        hears = kind == "vlm" and "stt" in fitting  # a projector may be for sound
        if fitting and kind not in fitting and not hears:
            raise wrong_kind(model.name, kind, route)
        return None
    if not fitting:
        raise ApiError(404, "unknown_route", f"{model.name!r} is a built-in model, and none of those serves {route}.")
    if kind in fitting or (kind is None and (files is None or files.damage)):
        return None  # with no kind, its download or its damage comes first
    if other := next((each for each in fitting if files and each in files.other_kinds), None):
        return other
    raise wrong_kind(model.name, kind, route)


def wrong_kind(name: str, kind: str | None, route: str) -> ApiError:
    fitting = kinds_serving(route)
    serves = f"a model of kind {kind}, which serves {', '.join(KINDS[kind].routes)}" if kind else "of another kind"
    remedy = f"{route} needs kind {' or '.join(fitting)}: name such a model, or set `kind: {fitting[0]}` on this one"
    advice = backends.missing_extra(fitting[0])
    return ApiError(400, "wrong_kind", f"{name!r} is {serves}. {remedy}." + (f" Also, {advice}" if advice else ""))
