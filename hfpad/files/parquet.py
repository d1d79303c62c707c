"""Parquet, with the types and the `datasets` features that it stores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from hfpad.errors import HfpadError, show
from hfpad.files.files import BLOCK_SIZE, Contents, File

_MOST_ROWS = 2048  # A dictionary hides how long the rows are.


def read_parquet(file: File) -> Contents:
    with _open(file) as parquet:
        return Contents(parquet.schema_arrow, _blocks(file))


def _blocks(file: File) -> Iterator[pa.Table]:
    with _open(file) as parquet:
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            rows = min(BLOCK_SIZE * group.num_rows // max(group.total_byte_size, 1) + 1, _MOST_ROWS)
            for batch in parquet.iter_batches(rows, row_groups=[number], use_threads=False):
                yield pa.Table.from_batches([batch])


@contextmanager
def _open(file: File) -> Iterator[pq.ParquetFile]:
    with file.open() as stream:
        try:
            yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)  # or a row group is read whole
        except pa.ArrowException as error:
            raise HfpadError(f"Cannot read {file} as Parquet: {show(str(error))}.") from error
