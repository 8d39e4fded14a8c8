"""A body's `Content-Encoding`."""

import sys
import zlib
from collections.abc import Iterator
from typing import Any

from router.errors import ApiError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ENCODINGS = ("gzip", "x-gzip", "deflate", "zstd")
_BLOCK_BYTES = 256 * 1024
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_MOST_FRAMES = 1000  # empty ones would cost time without ever reaching the size limit
# HTTP allows a window of 8 MiB, where the library's default would let each request hold 128.
_ZSTD_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}


class Decoder:
    """Decodes a compressed body a block at a time, so that the size limit applies before memory is spent."""

    def __init__(self, encoding: str) -> None:
        if encoding not in ENCODINGS:
            message = f"Content-Encoding {encoding[:40]!r} is not supported. Use gzip, deflate or zstd, or none."
            raise ApiError(415, "unsupported_encoding", message)
        self._encoding = encoding
        self._frames = 0
        self._stream = self._new_stream()

    def _new_stream(self) -> Any:
        self._frames += 1
        if self._frames > _MOST_FRAMES:
            raise self._broken(f"it has more than {_MOST_FRAMES} frames")
        if self._encoding == "zstd":
            return zstd.ZstdDecompressor(options=_ZSTD_WINDOW)
        return zlib.decompressobj(_GZIP_OR_ZLIB)

    def feed(self, data: bytes) -> Iterator[bytes]:
        more = True
        while more:
            if self._stream.eof:
                self._stream = self._new_stream()
            try:
                block = self._stream.decompress(data, _BLOCK_BYTES)
            except (zlib.error, zstd.ZstdError) as error:
                raise self._broken(str(error)) from error
            yield block
            # zlib hands back the input that it hasn't used, where zstd keeps it.
            data = self._stream.unused_data if self._stream.eof else getattr(self._stream, "unconsumed_tail", b"")
            more = bool(data) or (len(block) == _BLOCK_BYTES and not self._stream.eof)

    def finish(self) -> None:
        if not self._stream.eof:
            raise self._broken("it ends early")

    def _broken(self, cause: str) -> ApiError:
        return ApiError(400, "invalid_encoding", f"The body is not valid {self._encoding}: {cause}.")
