"""Linear classifiers: the squared-hinge support vector machine, and multinomial logistic regression."""

from functools import partial
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
from dask.array.core import Array
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from ..solvers.internals import current_client
from ..solvers.linear import LinearNewton, scores
from ..solvers.runners import Runner
from .base import all_or_nothing
from .batches import as_asked, by_blocks, step_result
from .linear import LinearModel
from .losses import Deviance, Softmax, SquaredHinge
from .pairing import in_step, lazy_pairs
from .targets import by_class, classes_and_labels, cut_like, mean_of, per_row, row_weights


def _best_class(dtype: np.dtype, scores: np.ndarray) -> np.ndarray:
    return (scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(axis=1)).astype(dtype)


def _probabilities(scores: np.ndarray) -> np.ndarray:
    return special.expit(np.hstack([-scores, scores])) if scores.shape[1] == 1 else special.softmax(scores, axis=1)


def _are_right(y: np.ndarray, found: np.ndarray) -> np.ndarray:
    if len(y):
        accuracy_score(y, found)  # which refuses labels that are no classes, or that are of another kind
    return y == found


class _Classifier(ClassifierMixin, LinearModel):
    intercept_: np.ndarray

    _needed = ("coef_", "intercept_", "classes_")

    def __init__(
        self,
        C: float = 1.0,
        fit_intercept: bool = True,
        *,
        class_weight: Any = None,
        categorical: Any = None,
        max_iter: int = 100,
        tol: float = 1e-7,
        dtype: Any = "float64",
        optimize: bool = True,
        verbose: bool = False,
        warm_start: bool = False,
        checkpoint: Any = None,
        checkpoint_every: int = 10,
    ) -> None:
        self.dtype = dtype
        self.C, self.fit_intercept, self.max_iter, self.tol = C, fit_intercept, max_iter, tol
        self.class_weight, self.categorical = class_weight, categorical
        self.optimize, self.verbose, self.warm_start = optimize, verbose, warm_start
        self.checkpoint, self.checkpoint_every = checkpoint, checkpoint_every

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._check_loop()
        self._check("C", strictly=True)
        runner = self._runner(self.optimize)
        X, y, sample_weight = in_step(X, y=y, sample_weight=sample_weight)
        X, weights = self._weighted(X, sample_weight, reset=True)
        X = runner.sharded_as_tasks(X)
        weights = cut_like(X, weights)
        classes, labels = classes_and_labels(per_row(y, "y", X, numeric=False), weights, X, type(self).__name__)
        weighted = runner.rows(self.C * by_class(weights, self.class_weight, classes, labels), X)
        plain = None if self.class_weight is None or len(classes) == 2 else runner.rows(self.C * weights, X)
        count = 1 if len(classes) == 2 else len(classes)
        newton = self._newton(runner, X, runner.rows(labels, X), count, weighted, plain)
        start = np.zeros(X.shape[1] + 1 if count == 1 else (X.shape[1] + 1, count))
        if (coef := self._resumed("coef_", (count, X.shape[1]))) is not None:
            warm = np.empty((X.shape[1] + 1, count))
            warm[:-1], warm[-1] = coef.T, self.intercept_ * self.fit_intercept
            start = newton.better_start(start, warm.reshape(start.shape))
        checkpoint = self._checkpoint_of(X, *newton.data, coef)
        self._iterate(*newton.resumed(start, self.tol, checkpoint, self.checkpoint_every), checkpoint)
        parameters = newton.solution.reshape(-1, count)
        self.classes_, self.coef_, self.intercept_ = classes, parameters[:-1].T.copy(), parameters[-1].copy()
        return self

    def decision_function(self, X: Any, *, lazy: bool = False) -> Any:
        """Each row's score for each class, or for the second class if there are two. With `lazy` they stay on the
        workers, as a Dask array."""
        found = self._scores(X, lazy)
        return found[:, 0] if found.shape[1] == 1 else found

    def predict(self, X: Any, *, lazy: bool = False) -> Any:
        """Each row's class. With `lazy` they stay on the workers, as a Dask array."""
        found = self._scores(X, lazy or current_client() is not None)
        positions = by_blocks(partial(_best_class, np.min_scalar_type(len(self.classes_))), found)
        return by_blocks(self.classes_.take, as_asked(positions, lazy))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the rows whose class is predicted."""
        X, y, sample_weight = in_step(X, y=y, sample_weight=sample_weight)
        if current_client() is None or not dask.is_dask_collection(y) or y.ndim != 1:
            return super().score(X, y, sample_weight)
        found = self.predict(X, lazy=True)
        y = lazy_pairs(y=y)[0]
        if len(y) != len(found):
            raise ValueError(f"Inconsistent numbers of samples: X has {len(found):,} rows, but y has length {len(y):,}")
        weights = row_weights(sample_weight, found)
        return mean_of(da.map_blocks(_are_right, y.rechunk(found.chunks), found, meta=np.empty(0, bool)), weights)

    def _scores(self, X: Any, lazy: bool) -> Any:
        check_is_fitted(self, "coef_")
        runner = self._runner(self.optimize)
        return step_result(runner, scores, self._design(X), self.coef_.T, self.intercept_, lazy=lazy)

    def _saved_parameters(self) -> dict[str, Any]:
        """The parameters as they are saved. JSON's keys are text, so a dict is saved as its pairs."""
        parameters = super()._saved_parameters()
        return parameters | (
            {"class_weight": list(map(list, self.class_weight.items()))} if isinstance(self.class_weight, dict) else {}
        )

    def _restore(self, arrays: dict[str, np.ndarray]) -> None:
        super()._restore(arrays)
        self.class_weight = dict(self.class_weight) if isinstance(self.class_weight, list) else self.class_weight

    def _newton(self, runner: Runner, X: Array, labels: Array, count: int, weights: Array, plain: Any) -> LinearNewton:
        """The solver for a fit. `plain` has the weights without the classes', if there are such and over two
        classes."""
        raise NotImplementedError


class L2SVM(_Classifier):
    """Minimizes `C` times the squared hinge loss plus half the squared coefficients, as `LinearSVC` does.

    As there, the intercept is penalized too, and each of several classes stands against the rest, where its
    `class_weight` counts for it alone.

    Args:
        C: The weight of the loss.
        fit_intercept: Whether there is an intercept.
        class_weight: Multiplies the weights of each class's rows: a dict by class, or "balanced".
        categorical: The columns of a data frame whose numbers are codes of categories.
        max_iter: The most iterations. Each is a Newton step, or quasi-Newton steps that gain about as much.
        tol: Stops when the objective is predicted to fall by less than this share. 0 runs every step.
        dtype: With float32, X is stored as such, and so multiplied in Newton's products. Gradients are float64.
        optimize: False runs the same source on stock Dask.
        verbose: Shows a progress bar with the loss.
        warm_start: Starts from the coefficients of the last fit, unless zeros are better.
        checkpoint: A folder. A fit that was cut off goes on from its last checkpoint there.
        checkpoint_every: The iterations from one checkpoint to the next.
    """

    def _newton(self, runner: Runner, X: Array, labels: Array, count: int, weights: Array, plain: Any) -> LinearNewton:
        classes = 1.0 if count == 1 else np.arange(count, dtype=float)
        return LinearNewton(
            runner, X, SquaredHinge(), (labels, classes, weights, plain), 1.0, 1.0 if self.fit_intercept else None
        )


class MLR(_Classifier):
    """Minimizes `C` times the log loss plus half the squared coefficients, as `LogisticRegression` does.

    Its arguments are those of `L2SVM`. The intercept is not penalized.
    """

    def predict_proba(self, X: Any, *, lazy: bool = False) -> Any:
        """Each row's probability for each class. With `lazy` they stay on the workers, as a Dask array."""
        return by_blocks(_probabilities, self._scores(X, lazy))

    def _newton(self, runner: Runner, X: Array, labels: Array, count: int, weights: Array, plain: Any) -> LinearNewton:
        intercept_penalty = 0.0 if self.fit_intercept else None
        if count == 1:
            return LinearNewton(
                runner, X, Deviance(None, "logit"), (labels, weights, 0.0, None), 1.0, intercept_penalty
            )
        return LinearNewton(
            runner, X, Softmax(), (labels, np.arange(count, dtype=float), weights), 1.0, intercept_penalty
        )
