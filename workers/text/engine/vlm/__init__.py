"""Loading a model with mlx-vlm, and choosing the backend that runs it."""

from contextlib import suppress
from importlib import import_module

from mlx_vlm import utils
from mlx_vlm.generate.diffusion import is_diffusion_model

from workers.contract.protocol import LoadSpec
from workers.text.engine.backend import Backend
from workers.text.engine.interface import EngineSettings
from workers.text.engine.vlm.backend import VlmBackend
from workers.text.engine.vlm.diffusion import DiffusionBackend


def import_architecture(architecture: str) -> None:
    with suppress(ImportError):  # the load will say that it is unknown, unless the model brings its own code
        import_module(f"mlx_vlm.models.{utils.get_model_type({'model_type': architecture})}")


def load(spec: LoadSpec, settings: EngineSettings) -> Backend:
    model, processor = utils.load(spec.path, settings.adapter_path, trust_remote_code=spec.trust_remote_code)
    return (DiffusionBackend if is_diffusion_model(model) else VlmBackend)(model, processor, spec, settings)
