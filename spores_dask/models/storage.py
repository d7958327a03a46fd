"""Fitted models in files: a zip of NumPy arrays with a JSON header, and no pickle. docs/files.md has the format."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils.validation import check_is_fitted

from ..io.atomic import write_atomically
from .als import ALS
from .base import Model
from .classifiers import L2SVM, MLR
from .glm import GLM
from .pnmf import PNMF

FORMAT, VERSION = "spores-dask model", 1
_NEEDED: dict[type[Model], tuple[str, ...]] = {
    ALS: ("row_factors_", "col_factors_", "mean_"),
    PNMF: ("row_factors_", "components_"),
    GLM: ("coef_", "intercept_"),
    L2SVM: ("coef_", "intercept_", "classes_"),
    MLR: ("coef_", "intercept_", "classes_"),
}


def save(model: Model, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Writes a fitted model. The file appears whole or not at all, and replaces another only if asked."""
    if type(model) not in _NEEDED:
        raise TypeError(f"Only the models of spores_dask.models can be saved, not {type(model).__name__}")
    check_is_fitted(model, _NEEDED[type(model)])
    arrays = {name: _plain(name, value) for name, value in vars(model).items() if _is_fitted_attribute(name)}
    if isinstance(model, ALS):
        arrays |= {"seen_indptr": model.seen_.indptr, "seen_indices": model.seen_.indices}
    # A generator's state cannot be kept, and a fitted model does not need it.
    parameters = {k: None if isinstance(v, np.random.RandomState) else v for k, v in model.get_params().items()}
    header = {"format": FORMAT, "version": VERSION, "model": type(model).__name__, "parameters": parameters}
    with write_atomically(path, overwrite) as file:
        np.savez(file, allow_pickle=False, header=json.dumps(header, default=np.generic.item), **arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `save` wrote."""
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                header = json.loads(str(stored["header"]))
                if header["format"] != FORMAT:
                    raise ValueError(f"its format is {header['format']!r}")
                if header["version"] <= VERSION:
                    return _restore(header, {name: stored[name] for name in stored.files})
        except (
            ValueError,
            KeyError,
            TypeError,
            EOFError,
            OSError,
            RuntimeError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise ValueError(f"{path} is damaged, or is not a saved model: {error}") from None
    raise ValueError(
        f"{path} has format version {header['version']}, which is newer than {VERSION}. Upgrade spores-dask."
    )


def _restore(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Model:
    kind = {kind.__name__: kind for kind in _NEEDED}[header["model"]]
    model = kind(**header["parameters"])
    for name in {*filter(_is_fitted_attribute, arrays), *_NEEDED[kind]}:
        setattr(model, name, arrays[name] if arrays[name].ndim else arrays[name].item())
    if hasattr(model, "feature_names_in_"):
        model.feature_names_in_ = model.feature_names_in_.astype(object)
    if isinstance(model, ALS):
        indices, shape = arrays["seen_indices"], (len(model.row_factors_), len(model.col_factors_))
        model._seen = scipy.sparse.csr_array((np.ones(len(indices), bool), indices, arrays["seen_indptr"]), shape)
        model._seen.check_format()
    return model


def _is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _plain(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype == object and (array := np.array(array.tolist())).dtype == object:
        raise ValueError(f"{name} holds objects that are neither numbers nor text, and cannot be saved")
    return array
