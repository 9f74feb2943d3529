"""How large the rows of a Parquet file are once decoded, in about the bytes that they would take as text.

The stored size says little: dictionaries and run lengths can pack a long bag into a few bytes.
"""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayrec.data.files import InputFile
from rayrec.data.formats.base import NOMINAL_ROW_BYTES

_VALUE_BYTES = 7  # of a number or a short id, with its separator
_SHORT_TEXT_BYTES = 32


def row_sizes(parquet: pq.ParquetFile, file: InputFile, leaves: Collection[int]) -> list[int]:
    """For each row group, the mean size of the stored columns with the numbers `leaves` in a row."""
    metadata = parquet.metadata
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    first = next((number for number, group in enumerate(groups) if group.num_rows), None)
    if first is None:
        return [NOMINAL_ROW_BYTES] * len(groups)
    widths = {leaf: _value_bytes(file, metadata, first, leaf) for leaf in leaves}

    def row_size(group: pq.RowGroupMetaData) -> int:
        total = 0.0
        for leaf, width in widths.items():
            column = group.column(leaf)
            total += max(column.total_uncompressed_size, column.num_values * width)
        return max(NOMINAL_ROW_BYTES, int(total / max(1, group.num_rows)))

    return list(map(row_size, groups))


def _value_bytes(file: InputFile, metadata: pq.FileMetaData, group: int, leaf: int) -> float:
    """The size of one value of a column. Only a dictionary that may hold long texts is read for this."""
    column = metadata.row_group(group).column(leaf)
    if column.physical_type != "BYTE_ARRAY" or not column.has_dictionary_page:
        return _VALUE_BYTES
    if ".key_value." in column.path_in_schema:  # Arrow cannot read the keys of a map without its values
        return _VALUE_BYTES
    statistics = column.statistics
    if statistics and statistics.has_min_max:
        longer = max(len(statistics.min_raw), len(statistics.max_raw))
        if longer <= _SHORT_TEXT_BYTES:
            return max(_VALUE_BYTES, longer + 1)
    path = column.path_in_schema
    with file.open() as opened:
        parquet = pq.ParquetFile(opened, metadata=metadata, read_dictionary=[path], buffer_size=2**18, pre_buffer=False)
        values = next(parquet.iter_batches(1, [group], [path], use_threads=False)).column(0)
    while isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray | pa.StructArray):
        values = values.field(0) if isinstance(values, pa.StructArray) else values.values
    if not isinstance(values, pa.DictionaryArray):
        return _VALUE_BYTES
    return max(_VALUE_BYTES, pc.mean(pc.binary_length(values.dictionary)).as_py() or 0)
