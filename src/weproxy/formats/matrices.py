"""Pairs the rows of a matrix with their keys, from another array of the same file or from a file of keys."""

from collections.abc import Mapping
from itertools import count

import numpy as np

from weproxy.formats.arrays import Array
from weproxy.formats.columns import Columns, Kind, Wanted
from weproxy.formats.key_files import KeyFile
from weproxy.formats.reader import SPARSE_ADVICE, FormatError, FormatReader
from weproxy.formats.rows import RowReader


def matrix_reader(
    arrays: Mapping[str, Array], key_file: KeyFile | None, wanted: Wanted, prefix: bytes
) -> tuple[FormatReader, int]:
    """Return the reader and its number of rows. The only array of a .npy file has an empty name."""
    if {"data", "format", "shape"} <= arrays.keys():
        raise FormatError(f"is a sparse matrix from SciPy; {SPARSE_ADVICE}")
    listed = [*arrays.values()]
    if len(listed) == 1:
        listed[0].check_is_matrix()
    if "" in arrays and wanted.vector is not None:
        raise FormatError("holds a single array, so --vector has nothing to choose from")
    columns = Columns((array.column(name) for name, array in arrays.items()), "array")
    vector = columns.choose_vector(wanted.vector)
    (matrix := listed[vector[0]]).check_is_matrix()
    rows = matrix.shape[0]

    if key_file is not None:
        keys, origin = key_file.keys(rows), key_file.origin
    elif not any(column.kind in (Kind.TEXT, Kind.WHOLE) for column in columns):
        raise FormatError(f"has {rows:,} vectors but no keys; add --keys FILE, a file with one key on each line")
    else:
        key = columns.choose_key(wanted.key, vector)
        keys, origin = listed[key].keys(), columns.named([key])
        if (found := listed[key].shape[0]) != rows:
            raise FormatError(f"{origin} has {found:,} keys, but {columns.named(vector)} has {rows:,} vectors")

    pairs = zip(keys, matrix.vectors(), strict=True)
    reader = RowReader(((row, *pair) for row, pair in zip(count(1), pairs)), np.asarray, "row", prefix)
    reader.columns_read = f"keys from {origin}" + f", vectors from {columns.named(vector)}" * ("" not in arrays)
    return reader, rows
