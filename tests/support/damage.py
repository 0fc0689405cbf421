"""Damaged copies of sound bytes, for hypothesis."""

from hypothesis import strategies as st

from diloco_sparse.wire.primitives import concatenate


def array(data):
    return concatenate([bytes(data)])


@st.composite
def damaged(draw, data):
    """The bytes with a few of them changed, removed or added."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        # Lengths and counts lie near the ends.
        near_an_end = st.integers(-min(60, len(data)), min(60, len(data)))
        at = draw(near_an_end | st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return array(data)
