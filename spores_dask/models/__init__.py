"""scikit-learn estimators whose source is plain Dask array algebra."""

from .als import ALS
from .classifiers import L2SVM, MLR
from .glm import GLM
from .pnmf import PNMF
from .saved import load, save

__all__ = ["ALS", "GLM", "L2SVM", "MLR", "PNMF", "load", "save"]
