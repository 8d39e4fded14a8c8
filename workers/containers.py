"""Opening a client's media file with FFmpeg."""

from typing import Any

import av
from av.container import InputContainer

# FFmpeg also reads playlists and concat scripts, which open whatever files and URLs they name. None is listed here,
# and with no protocol allowed, nothing but the file in hand can be opened.
_DEMUXERS = "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff,caf,amr,asf,au,avi,mpeg,mpegts"
_SAFE_INPUT = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
# Before 19, which Python 3.11 can't install, PyAV fails on a tag that isn't UTF-8. From 19 on, it has no such argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}


def open_media(file: Any) -> InputContainer:
    container: InputContainer = av.open(file, "r", container_options=_SAFE_INPUT, **_ANY_TAGS)
    return container
