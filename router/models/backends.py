"""The router's names for `workers.contract.backends`."""

from workers.contract.backends import architecture, has_extra, may_run, missing_extra, model_types, package_of
from workers.contract.kinds import EXTRA_MODULES

__all__ = ["EXTRA_MODULES", "architecture", "has_extra", "may_run", "missing_extra", "model_types", "package_of"]
