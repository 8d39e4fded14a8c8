"""What the three kinds of audio worker are built on."""

from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn, TypeVar

from workers import media
from workers.audio import recordings, uploads
from workers.audio.inference import Inference
from workers.audio.recordings import Recording
from workers.audio.room import PieceRoom
from workers.contract.protocol import LoadSpec
from workers.contract.speech import SpeechOptions
from workers.runtime import server
from workers.runtime.fields import FormFields
from workers.runtime.host import Host
from workers.runtime.server import WorkerRequest

F = TypeVar("F", bound=FormFields)


class Runner:
    """Construct it on the thread that loads the model, before the load."""

    def __init__(self, spec: LoadSpec, host: Host) -> None:
        self.spec = spec
        self.host = host
        self.inference = Inference(host)
        self.room = PieceRoom(host.memory, self.inference)
        self.scratch = media.scratch_folder(spec)
        self.own_options = SpeechOptions.own(spec.options, spec.kind)
        self.model_options = {
            name: value for name, value in spec.options.items() if name not in SpeechOptions.model_fields
        }

    def serve(self, routes: server.Routes) -> NoReturn:
        server.listen_in_background(routes, self.spec, self.host)
        self.inference.work()

    def scratch_wav(self, request: WorkerRequest) -> Path:
        """An empty file that lasts as long as the request."""
        return request.cleanup.enter_context(recordings.scratch_wav(self.scratch))

    async def read_upload(
        self, request: WorkerRequest, schema: type[F], rate: int, max_seconds: float
    ) -> tuple[F, Recording]:
        with TemporaryFile(dir=self.scratch) as upload:
            fields = schema.read(await uploads.read_form(request.http, upload))
            target = self.scratch_wav(request)
            return fields, await recordings.decode(upload, target, rate, max_seconds, self.host.progress)
