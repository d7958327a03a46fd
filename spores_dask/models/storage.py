"""The file of a fitted model: a zip of NumPy arrays with a JSON header, and no pickle. docs/files.md has the format.

It includes what the model keeps of its training file, so that the command line can speak in that file's terms.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..io.archives import open_locally, read_archive, write_archive
from ..solvers.internals import StorageOptions, write_atomically
from ..solvers.kept import MAPPED_BYTES, Kept


class Source(NamedTuple):
    """What is known of the data that a model was fitted to. A field is None if it is not known. The model keeps each as
    a fitted attribute, such as `row_ids_`."""

    row_ids: np.ndarray | None = None  # the id of the row at each position
    col_ids: np.ndarray | None = None
    id_columns: np.ndarray | None = None  # the two columns of the table that held those ids
    zero_based: bool | None = None  # whether svmlight's feature indices counted from 0
    file_format: str | None = None


T = TypeVar("T")
FORMAT, VERSION = "spores-dask model", 2
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error)


def write(
    path: str | os.PathLike[str],
    name: str,
    parameters: dict[str, Any],
    fitted: dict[str, Any],
    overwrite: bool,
    storage_options: StorageOptions = None,
) -> None:
    # A generator's state cannot be kept, and a fitted model does not need it.
    parameters = {k: None if isinstance(v, np.random.RandomState) else v for k, v in parameters.items()}
    header = {"format": FORMAT, "version": VERSION, "model": name, "parameters": parameters}
    arrays = {key: _plain(key, value) for key, value in fitted.items()}
    # NumPy would pickle text of variable width.
    if texts := {key: arrays.pop(key).tolist() for key in list(arrays) if arrays[key].dtype.kind == "T"}:
        header["texts"] = texts
    with write_atomically(path, overwrite, storage_options=storage_options) as file:
        write_archive(file, {"header": json.dumps(header, default=lambda array: array.tolist()), **arrays})


def read(
    path: str | os.PathLike[str],
    restore: Callable[[str, dict[str, Any], dict[str, np.ndarray]], T],
    storage_options: StorageOptions = None,
) -> T:
    """What `restore` makes of the model's name, parameters and arrays. If it fails, the file counts as damaged."""
    with open_locally(path, storage_options) as file:
        try:
            stored = read_archive(file, MAPPED_BYTES)
            header = json.loads(str(stored["header"]))
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] <= VERSION:
                texts = {key: np.array(strings, "T") for key, strings in dict(header.get("texts", {})).items()}
                return restore(header["model"], header["parameters"], stored | texts)
        except _DAMAGE as error:
            raise ValueError(f"{path} is damaged, or is not a saved model: {error}") from None
    raise ValueError(
        f"{path} has format version {header['version']}, which is newer than {VERSION}. Upgrade spores-dask."
    )


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, Kept):
        return value.for_saving()
    array = np.asarray(value)
    if array.dtype == object and (array := np.array(array.tolist())).dtype == object:
        raise ValueError(f"{name} holds objects that are neither numbers nor text, and cannot be saved")
    return array
