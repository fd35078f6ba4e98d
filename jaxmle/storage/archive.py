"""The file of a saved fit: a zip that holds `fit.json`, and arrays in NumPy's format. docs/saving.md describes it."""

import json
import math
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1
_INDEX = "fit.json"
# An archive may unpack to this many times its size, and this many bytes more. jaxmle itself does not compress.
MOST_EXPANSION, ALLOWANCE = 100, 2**26
_HEADER = 4096  # bytes, at most, before an array's numbers


def write_archive(path: str | os.PathLike[str], contents: dict[str, Any], arrays: list[np.ndarray]) -> None:
    """Write beside `path` and then move there, so that a failure leaves any earlier file whole."""
    path = Path(path).resolve()
    unfinished = path.with_name(f".{uuid.uuid4().hex}.partial")
    index = {"format": FORMAT, **contents, "arrays": [[array.dtype.str, array.shape] for array in arrays]}
    try:
        with open(unfinished, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_INDEX, json.dumps(index, allow_nan=False))
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_archive(path: str | os.PathLike[str]) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The contents and the arrays. No size is believed before it is checked, and no pickle is read."""
    with open(path, "rb") as file:
        with as_damage(path), zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > MOST_EXPANSION * os.fstat(file.fileno()).st_size + ALLOWANCE:
                raise ValueError(f"it would unpack to {size:,} bytes, far more than its size")
            contents = json.loads(archive.read(_INDEX))
            if contents["format"] == FORMAT:
                return contents, [_read_array(archive, k, *kind) for k, kind in enumerate(contents.pop("arrays"))]
            if not contents["format"] > FORMAT:
                raise ValueError("its format is unknown")
        raise ValueError(
            f"{path} has format {contents['format']}, which is newer than this jaxmle's, {FORMAT}. Upgrade jaxmle."
        )


@contextmanager
def as_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report whatever a file's contents make go wrong as a `ValueError` about that file."""
    of_zips = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
    try:
        yield
    except (*of_zips, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged, or is not a fit that jaxmle saved: {error}") from error


def _read_array(archive: zipfile.ZipFile, number: int, dtype: str, shape: list[int]) -> np.ndarray:
    name, declared = f"{number}.npy", math.prod(shape) * np.dtype(dtype).itemsize
    if not declared < archive.getinfo(name).file_size <= declared + _HEADER or not np.dtype(dtype).itemsize:
        raise ValueError(f"{name} does not have the size that it declares")
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        if np.lib.format.read_array_header_1_0(member)[::2] != (tuple(shape), np.dtype(dtype)):
            raise ValueError(f"{name} does not have the shape that it declares")
        member.seek(0)
        array = np.lib.format.read_array(member, allow_pickle=False)
        member.read()  # The checksum is compared at the end.
    return array
