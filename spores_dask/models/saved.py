"""`save` and `load`, for any of the models."""

import os
from typing import Any

import numpy as np

from . import storage
from .als import ALS
from .base import Model
from .classifiers import L2SVM, MLR
from .glm import GLM
from .pca import PCA
from .pnmf import PNMF
from .recommender import Recommender

_KINDS = {kind.__name__: kind for kind in (ALS, GLM, L2SVM, MLR, PCA, PNMF, Recommender)}


def save(
    model: Model,
    path: str | os.PathLike[str],
    overwrite: bool = False,
    *,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Writes a fitted model to a path or an fsspec URL. The file appears whole or not at all, and replaces another
    only if asked."""
    if not isinstance(model, Model):
        raise TypeError(f"Only the models of spores_dask.models can be saved, not {type(model).__name__}")
    model.save(path, overwrite, storage_options=storage_options)


def load(path: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None) -> Any:
    """The model that `save` wrote, from a path or an fsspec URL."""
    return storage.read(path, _restore, storage_options)


def _restore(name: str, parameters: dict[str, Any], arrays: dict[str, np.ndarray]) -> Model:
    model = _KINDS[name](**parameters)
    model._restore(arrays)
    return model
