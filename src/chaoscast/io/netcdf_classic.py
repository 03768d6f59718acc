"""Truncation check for the classic NetCDF formats: CDF-1, CDF-2 and CDF-5."""

import math
import os
from pathlib import Path
from typing import BinaryIO

_ITEM_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))  # by nc_type


def require_complete_file(path: Path) -> None:
    """Raise EOFError for a truncated classic file, whose missing part netCDF4 reads as zeros."""
    with path.open("rb") as file:
        magic = file.read(4)
        if magic in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            expected_size, size = _compute_file_size(file, magic[3]), path.stat().st_size
            if size < expected_size:
                raise EOFError(f"truncated to {size:,} bytes; expected {expected_size:,}")


def _compute_file_size(file: BinaryIO, version: int) -> int:
    """Parse the header and return the offset at which the last variable ends."""

    def read_integer(width: int = 8 if version == 5 else 4) -> int:
        if len(buffer := file.read(width)) < width:
            raise EOFError("truncated header")
        return int.from_bytes(buffer)

    def skip_padded(item_size: int = 1) -> None:
        file.seek(4 * math.ceil(read_integer() * item_size / 4), os.SEEK_CUR)

    def read_list_length() -> int:
        read_integer(4)  # the list's tag
        return read_integer()

    def skip_attributes() -> None:
        for _ in range(read_list_length()):
            skip_padded()
            skip_padded(_ITEM_SIZES[read_integer(4)])

    record_count, dim_sizes = read_integer(), []
    for _ in range(read_list_length()):
        skip_padded()
        dim_sizes.append(read_integer())
    skip_attributes()
    fixed_ends, record_ends, record_sizes = [0], [], []
    for _ in range(read_list_length()):
        skip_padded()
        shape = [dim_sizes[read_integer()] for _ in range(read_integer())]
        skip_attributes()
        size = math.prod(filter(None, shape)) * _ITEM_SIZES[read_integer(4)]
        read_integer()  # the stored size, which overflows for large variables
        end = read_integer(4 if version == 1 else 8) + size
        if 0 in shape:  # the record dimension has size 0
            record_ends.append(end)
            record_sizes.append(size)
        else:
            fixed_ends.append(end)
    if len(record_sizes) > 1:  # a single record variable is not padded
        record_sizes = [4 * math.ceil(size / 4) for size in record_sizes]
    last_record_offset = (record_count - 1) * sum(record_sizes)
    return max(fixed_ends + [end + last_record_offset for end in record_ends if record_count])
