"""Making the registry, not model code, decide whether transformers runs code from a model's repo.

Many of mlx-audio's models pass `trust_remote_code=True` whatever their caller wants.
"""

import sys
from typing import Any, NoReturn


def enforce(trusted: bool) -> None:
    from transformers import dynamic_module_utils

    def resolve(_asked: object, _name: object, has_local_code: bool, has_remote_code: bool, *_: Any, **__: Any) -> bool:
        if has_remote_code and not has_local_code and not trusted:
            _refuse()
        return trusted

    original = dynamic_module_utils.resolve_trust_remote_code
    # Modules that are already imported hold references of their own; later ones take it from the patched source.
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.") and vars(module).get("resolve_trust_remote_code") is original:
            vars(module)["resolve_trust_remote_code"] = resolve
    if not trusted:
        # Every import of a repo's code ends here, whether or not it asked first.
        dynamic_module_utils.get_class_in_module = _refuse


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise PermissionError(
        "This model runs code from its repo. If you trust it, set trust_remote_code: true in the registry."
    )
