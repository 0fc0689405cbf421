"""Huffman coding of bytes, by zstd."""

import numpy as np
import zstandard

from diloco_sparse.errors import FormatError
from diloco_sparse.wire.primitives import Bytes, BytesLike, as_bytes

# The symbols have no repeats worth finding, so these settings leave little but Huffman coding.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)


def deflate(symbols: Bytes) -> bytes:
    return zstandard.ZstdCompressor(compression_params=_PARAMETERS).compress(symbols.data)


def inflate(frame: BytesLike, size: int, *, exact: bool = True) -> Bytes:
    """Decompress a frame, after checking that it holds `size` bytes (at most, unless `exact`)."""
    data = as_bytes(frame).data
    try:
        claimed = zstandard.frame_content_size(data)
        if claimed != size and (exact or not 0 <= claimed < size):
            raise FormatError(f"the symbols do not match their index: {claimed} bytes, not {size}")
        content = zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise FormatError(f"a compressed frame is damaged: {error}") from None
    return np.frombuffer(content, np.uint8)
