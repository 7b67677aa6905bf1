import io
import pickle
import zipfile
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import sparse

from distlearn.utils.serialization import (
    Decoder,
    Encoder,
    UnsupportedTypeError,
    pack_archive,
    unpack_archive,
)

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
dtypes = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.unicode_string_dtypes()
values = st.recursive(
    scalars | arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0)),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.integers() | st.sampled_from(["type", "cv", "checkpoint"]), inner)
    ),
)


def to_comparable(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return dict, to_comparable(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [to_comparable(item) for item in value]
    return type(value), repr(value)


@given(values)
def test_plain_values_round_trip_exactly(value):
    encoder = Encoder()
    data = pack_archive("document.json", encoder.encode_value(value, "value"), encoder.members)
    node, members = unpack_archive("document.json", data)
    assert to_comparable(Decoder(members).decode_node(node)) == to_comparable(value)


def test_unsupported_type_error_names_path():
    with pytest.raises(UnsupportedTypeError, match=r"value\.ratio\[1\], .* fractions\.Fraction"):
        Encoder().encode_value({"ratio": [1, Fraction(1, 3)]}, "value")


def test_embedded_objects_keep_their_types():
    value = {"items": (Fraction(1, 3), np.arange(3), sparse.csc_matrix(np.eye(2)))}
    encoder = Encoder(embed_objects=True)
    node = pickle.loads(pickle.dumps(encoder.encode_value(value, "value")))
    assert to_comparable(Decoder().decode_node(node)) == to_comparable(value)
    assert encoder.members == {}


def test_archive_rejects_members_larger_than_file():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("document.json", " " * 100_000 + "1")
    with pytest.raises(ValueError, match="larger than the file"):
        unpack_archive("document.json", file.getvalue())
