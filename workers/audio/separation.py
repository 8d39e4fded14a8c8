"""The source-separation worker, for SAM-Audio."""

import base64
import io
import json
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from workers import payloads
from workers.audio import decoding, encoding, server, upstream
from workers.audio.decoding import Recording
from workers.audio.inference import Inference
from workers.audio.speaker import to_samples
from workers.audio.uploads import read_form
from workers.contract.protocol import LoadSpec
from workers.host import Host
from workers.text.huggingface import govern_remote_code

# Both tracks go back inside one JSON body, which at this length is about 460 MB.
MAX_AUDIO_SECONDS = 1800
# Decoding the latents in chunks bounds the memory that it takes.
DECODE_CHUNK_FRAMES = 50


def warm(architecture: str | None) -> Iterator[None]:
    yield from upstream.warm("sts", "sam_audio")
    yield from upstream.import_each(["transformers:T5Tokenizer", "transformers:T5Config"])


def serve(spec: LoadSpec, host: Host) -> None:
    inference = Inference(host)
    model = _load(spec)
    max_seconds = upstream.max_audio_seconds(spec, MAX_AUDIO_SECONDS)
    folder = server.scratch_folder(spec)

    async def handle(request: web.Request) -> web.StreamResponse:
        with decoding.scratch_wav(folder) as path:
            async with read_form(request, folder) as (fields, upload):
                description = fields.text("description") or "speech"
                solver = {
                    "method": fields.choice("method", ("midpoint", "euler")) or "midpoint",
                    "step_size": 1 / (fields.integer("steps", 2, 128) or 16),
                }
                recording = await decoding.decode(upload, path, model.sample_rate, max_seconds, host.progress)
            options = {"ode_decode_chunk_size": DECODE_CHUNK_FRAMES, **upstream.model_options(spec), "ode_opt": solver}
            return await inference.call(partial(_separate, model, recording, description, options))

    server.run([web.post("/v1/audio/separations", handle)], spec, host, inference)


def _load(spec: LoadSpec) -> Any:
    from mlx_audio.sts.models.sam_audio import SAMAudio

    # Given any other model's folder, SAM-Audio would build its largest size and leave the weights random.
    if not {"audio_codec", "transformer"} <= json.loads((Path(spec.path) / "config.json").read_bytes()).keys():
        raise ValueError("Separation needs a SAM-Audio model, such as mlx-community/sam-audio-large-fp16.")
    govern_remote_code(spec.trust_remote_code, {})
    with warnings.catch_warnings():
        # Missing or damaged weights are only a warning to it.
        warnings.filterwarnings("error", "Could not load weights|Weights not found")
        model = SAMAudio.from_pretrained(spec.path)
    _load_text_encoder(model.text_encoder)
    upstream.read_weights(model, spec)
    return model


def _load_text_encoder(encoder: Any) -> None:
    """T5 is a repo of its own. Left alone, it loads during the first request, and calls the hub even when cached."""
    from huggingface_hub import constants

    configured = constants.HF_HUB_OFFLINE
    try:
        constants.HF_HUB_OFFLINE = True
        encoder._lazy_load()
    except (OSError, ImportError, ValueError):
        constants.HF_HUB_OFFLINE = configured
        encoder._lazy_load()
    finally:
        constants.HF_HUB_OFFLINE = configured


def _separate(model: Any, recording: Recording, description: str, options: dict[str, Any]) -> web.Response:
    batch = model.processor(descriptions=[description], audios=[recording.read(0, recording.length)])
    anchors = {"anchor_ids": batch.anchor_ids, "anchor_alignment": batch.anchor_alignment}
    result = model.separate_long(batch.audios, batch.descriptions, **anchors, **options)

    def track(audio: Any) -> str:
        file = io.BytesIO()
        # The codec pads its output to a whole number of frames.
        decoding.write_wav(file, encoding.to_pcm(to_samples(audio)[: recording.length]), recording.rate)
        return base64.b64encode(file.getbuffer()).decode()

    tracks = {"target": track(result.target[0]), "residual": track(result.residual[0])}
    return payloads.json_response({**tracks, "sample_rate": recording.rate})
