"""scikit-learn estimators whose source is plain Dask array algebra."""

from .als import ALS
from .classifiers import L2SVM, MLR
from .glm import GLM
from .joins import Join
from .pca import PCA
from .pnmf import PNMF
from .recommender import Recommender
from .saved import load, save

__all__ = ["ALS", "GLM", "L2SVM", "MLR", "PCA", "PNMF", "Join", "Recommender", "load", "save"]
