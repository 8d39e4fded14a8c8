"""A recording and its fields, as the form that the transcription route takes."""

import httpx


def encode_upload(fields: dict[str, str], file_name: str, audio: bytes) -> tuple[bytes, str]:
    """The body and its content type."""
    request = httpx.Request("POST", "/", data=fields, files={"file": (file_name, audio)})
    return request.read(), request.headers["Content-Type"]
