"""The decompressor, against the standard library's compressors."""

import gzip
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from router.calls.decoding import Decoder, zstd
from router.errors import ApiError

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
BLOCK = 256 * 1024
FRAMES = st.binary(max_size=50) | st.sampled_from([BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 3 * BLOCK + 7]).map(bytes)


def decode(encoding, chunks):
    decoder = Decoder(encoding)
    blocks = [block for chunk in chunks for block in decoder.feed(chunk)]
    decoder.finish()
    return blocks


@settings(seeded, max_examples=150)
@given(st.sampled_from(list(COMPRESSORS)), st.lists(FRAMES, min_size=1, max_size=3), st.integers(1, 3000))
def test_any_split_of_any_frames_decodes_to_the_original_in_small_blocks(encoding, frames, step):
    packed = b"".join(map(COMPRESSORS[encoding], frames))
    blocks = decode(encoding, [packed[at : at + step] for at in range(0, len(packed), step)])
    assert b"".join(blocks) == b"".join(frames)
    assert max(map(len, blocks)) <= BLOCK


@settings(seeded, max_examples=100)
@given(st.sampled_from(list(COMPRESSORS)), FRAMES, st.data())
def test_a_stream_cut_short_is_refused(encoding, frame, data):
    packed = COMPRESSORS[encoding](frame)
    with pytest.raises(ApiError, match="ends early"):
        decode(encoding, [packed[: data.draw(st.integers(1, len(packed) - 1))]])


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_other_bytes_after_the_stream_and_endless_empty_frames_are_refused(encoding):
    with pytest.raises(ApiError, match=f"not valid {encoding}"):
        decode(encoding, [COMPRESSORS[encoding](b"{}") + b"trailing text"])
    with pytest.raises(ApiError, match="frames"):
        decode(encoding, [COMPRESSORS[encoding](b"") * 1001])


def test_a_zstd_window_may_be_8_mib_and_no_larger():
    def packed(window_log):
        compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: window_log})
        return [compressor.compress(b"{}") + compressor.flush()]

    assert b"".join(decode("zstd", packed(23))) == b"{}"
    with pytest.raises(ApiError, match="memory"):
        decode("zstd", packed(24))
