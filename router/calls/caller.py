"""Who asks: which models they may use and see, and how soon they are served."""

import contextlib
import hashlib
import re
from dataclasses import dataclass

from router.config import Model
from router.config.resolved import Key
from router.config.schema import PRIORITIES
from router.errors import ApiError, did_you_mean, without_output
from router.models.names import Names, Target
from router.models.registry import Registry

_TIERS = {"priority": "high", "flex": "low"}
_HIDDEN_MODEL = "another model"
_FOR_REQUEST = re.compile(r" \(request \S+\)")


def key_digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


def priority_of_tier(service_tier: object) -> str | None:
    """The other tiers, such as `auto` and `default`, leave the choice to the server."""
    return _TIERS.get(service_tier.lower()) if isinstance(service_tier, str) else None


@dataclass(frozen=True, slots=True)
class Caller:
    key: Key | None = None
    is_admin: bool = True
    priority: str | None = None  # what the request itself asks for
    keep_alive_seconds: float | None = None

    @property
    def key_id(self) -> str:
        """Tells one key from another without holding it. It is empty where there are no keys."""
        return key_digest(self.key.key) if self.key else ""

    @property
    def key_name(self) -> str:
        return (self.key and self.key.name) or ""

    @property
    def is_bounded(self) -> bool:
        return self.key is not None and self.key.models is not None

    def may_use(self, name: str, model_name: str) -> bool:
        return self.key is None or self.key.allows(name, model_name)

    def sees(self, model: Model | str) -> bool:
        """Given a whole model, one allowed alias is enough."""
        names = (model,) if isinstance(model, str) else (model.name, *model.entry.aliases)
        return self.key is None or self.key.allows(*names)

    def visible(self, names: Names) -> dict[str, Target]:
        if not self.is_bounded:
            return names.targets
        return {name: target for name, target in names.targets.items() if self.may_use(name, target.model.name)}

    def resolve(self, names: Names, name: str) -> Target:
        """A model that the key may not use gets the same answer as one that doesn't exist."""
        try:
            target = names.resolve(name)
            if self.may_use(target.name, target.model.name):
                return target
        except ApiError:
            if not self.is_bounded:
                raise
        hint = did_you_mean(name, self.visible(names), most=3)
        message = f"There is no model named {name[:200]!r} for this key.{hint} GET /v1/models lists them all."
        raise ApiError(404, "model_not_found", message)

    async def find(self, registry: Registry, name: str) -> Target:
        """Like `resolve`, but an unknown name may be a model that has only just come onto the disk."""
        if registry.config.discover is not None and not registry.names.knows(name):
            with contextlib.suppress(ApiError):
                await registry.resolve(name)
        return self.resolve(registry.names, name)

    def priority_for(self, target: Target) -> str:
        """The request's, or else its alias's, its key's or its model's. The key's is also the ceiling."""
        entry, ceiling = target.model.entry, self.key.priority if self.key else None
        of_alias, of_model = target.priority, entry.priority
        if by_default := priority_of_tier(tier := target.defaults.get("service_tier")):
            if tier == entry.defaults.get("service_tier"):
                of_model = by_default
            else:
                of_alias = of_alias or by_default
        priority = self.priority or of_alias or ceiling or of_model
        return max(priority, ceiling, key=PRIORITIES.index) if ceiling else priority

    def censor(self, text: str, names: Names) -> str:
        """Take out of a message what this caller may not read: a worker's output, and others' requests and models."""
        if not self.is_admin:
            text = _FOR_REQUEST.sub("", without_output(text))
        if not self.is_bounded:
            return text
        known = {name: model for name, model in names.former.items() if name in text}
        known |= {name: target.model for name, target in names.targets.items() if name in text}
        found = [name for name, model in known.items() if not self.sees(model)]
        for name in sorted(found, key=len, reverse=True):
            text = re.sub(rf"(?<![\w/.:-])'?{re.escape(name)}'?(?![\w/-]|[.:]\w)", _HIDDEN_MODEL, text)
        return text


ANYONE = Caller()
