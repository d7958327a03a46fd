"""Generalized linear models."""

import warnings
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from scipy import special
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from ..api.compute import compute
from ..exceptions import PoorFitWarning
from ..io.features import Feature
from ..solvers.internals import current_client
from ..solvers.linear import scores
from ..solvers.runners import place
from ..solvers.whitening import Hessian
from .base import all_or_nothing
from .batches import as_asked, by_blocks, step_result
from .inference import fit_statistics, unit_errors
from .linear import LinearModel
from .losses import LINKS, Deviance
from .pairing import in_step
from .paths import cross_validated
from .regression import Regression, solved, total_loss
from .targets import (
    as_numbers,
    as_vector,
    count_columns,
    cut_like,
    mean_of,
    per_row,
    per_row_or_constant,
    shares_and_trials,
    two_words,
)

_ERRORS_UP_TO = 500  # coefficients, for which a fit without a penalty finds the standard errors unasked
_OPTIONAL = ("alphas_", "coef_path_", "cv_deviance_", "std_errors_", "theta_", "classes_")
POWERS = {
    "gaussian": 0,
    "binomial": None,
    "poisson": 1,
    "negative_binomial": 1,
    "gamma": 2,
    "inverse_gaussian": 3,
    "tweedie": "power",
}


def _means(link: str, scores: np.ndarray, offset: np.ndarray) -> np.ndarray:
    return LINKS[link].mean(scores + offset)


def _losses_at(loss: Deviance, theta: float | None, score: float, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's loss if all had the one score, and 0 for a row without weight."""
    with np.errstate(all="ignore"):
        constant = np.full(len(y), score)
        return np.where(weights > 0, loss.of(y, constant, LINKS[loss.link].mean(constant), theta), 0)


class GLM(RegressorMixin, LinearModel):
    """Minimizes half the mean deviance plus `alpha` times a penalty, as scikit-learn and glum do.

    X may be a data frame of pandas or Dask. Its text and its categories become sparse columns of zeros and ones.

    Args:
        family: gaussian, binomial, poisson, negative_binomial, gamma, inverse_gaussian or tweedie.
        link: identity, log, sqrt, inverse, inverse_squared, logit, probit or cloglog. "auto" is identity
            for gaussian and for a power of 0 or less, logit for binomial, and otherwise log.
        alpha: The weight of the penalty. The intercept has none. "cv" chooses it by cross-validation along a
            path, and a list chooses among its values.
        fit_intercept: Whether there is an intercept.
        power: The tweedie family's variance is the mean to this power: 0 or less, or 1 or more.
        l1_ratio: The share of the penalty that is on the absolute coefficients. The rest is on half their squares.
        theta: The negative binomial's variance is `mean + theta * mean**2`. "auto" estimates it.
        cv: The number of folds, which are shuffled, or one of scikit-learn's splitters. `fit` takes their `groups`.
        categorical: The columns of a data frame whose numbers are codes of categories.
        drop_first: Whether a category's first level is left to the intercept. "auto" does so if `alpha` is 0.
        max_iter: The most iterations. Each is a Newton step, or quasi-Newton steps that gain about as much.
        tol: Stops when the objective is predicted to fall by less than this share. 0 runs every step.
        dtype: With float32, X is stored as such, and so multiplied in Newton's products. Gradients are float64.
        optimize: False runs the same source on stock Dask.
        verbose: Shows a progress bar with the loss.
        warm_start: Starts from the coefficients of the last fit, unless zeros are better or alpha is to be chosen.
        checkpoint: A folder. A fit that was cut off goes on from its last checkpoint there.
        checkpoint_every: The iterations from one checkpoint to the next.
    """

    intercept_: float

    _needed = ("coef_", "intercept_")
    __metadata_request__fit = {"groups": False}  # noqa: RUF012 (a search's `groups` are for its own splitter)

    def __init__(
        self,
        family: str = "gaussian",
        link: str | None = "auto",
        alpha: Any = 0.0,
        fit_intercept: bool = True,
        *,
        power: float = 1.5,
        l1_ratio: float = 0.0,
        theta: float | str = 1.0,
        cv: Any = 5,
        categorical: Any = None,
        drop_first: bool | str = "auto",
        max_iter: int = 100,
        tol: float = 1e-9,
        dtype: Any = "float64",
        optimize: bool = True,
        verbose: bool = False,
        warm_start: bool = False,
        checkpoint: Any = None,
        checkpoint_every: int = 10,
    ) -> None:
        self.dtype = dtype
        self.family, self.link, self.alpha, self.fit_intercept, self.power = (
            family,
            link,
            alpha,
            fit_intercept,
            power,
        )
        self.max_iter, self.tol, self.optimize, self.verbose, self.warm_start = (
            max_iter,
            tol,
            optimize,
            verbose,
            warm_start,
        )
        self.l1_ratio, self.theta, self.cv = l1_ratio, theta, cv
        self.categorical, self.drop_first = categorical, drop_first
        self.checkpoint, self.checkpoint_every = checkpoint, checkpoint_every

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, *, groups: Any = None) -> "GLM":
        """Fits the model. For the binomial family, y may also be two columns that count the successes and the failures,
        or two words, of which the later in `classes_` is the success.

        `offset` is added to each row's linear predictor. Rows with the same label in `groups` stay in one fold of `cv`.
        """
        self._check_loop()
        self._check("l1_ratio", most=1)
        alphas, l1_ratio = self._alphas(), float(self.l1_ratio)
        if groups is not None and alphas is not None and not alphas.ndim:
            raise ValueError("`groups` is for cross-validation. Leave it out, or give alpha='cv'.")
        if self.theta != "auto":
            self._check("theta", strictly=True)
        for name in _OPTIONAL:
            self.__dict__.pop(name, None)
        X, y, sample_weight, offset, groups = in_step(X, y=y, sample_weight=sample_weight, offset=offset, groups=groups)
        problem = self._problem(X, y, sample_weight, offset, reset=True)
        coef = self._resumed("coef_", (problem.X.shape[1],))
        start = problem.start()
        if alphas is None or alphas.ndim:
            path = cross_validated(problem, start, alphas, l1_ratio, self.cv, groups, self.tol)
            self.alphas_, self.coef_path_, self.cv_deviance_ = path.alphas, path.parameters[:, :-1], path.deviances
            alphas, start = path.alphas[path.best], path.parameters[path.best]
        elif coef is not None:
            warm = np.append(coef, self.intercept_ * self.fit_intercept)
            start = problem.newton(float(alphas), l1_ratio).better_start(start, warm)
        alpha = float(alphas)
        if problem.theta and self.theta == "auto":
            start = problem.estimate_theta(start, alpha, l1_ratio, self.tol)
        newton = problem.newton(alpha, l1_ratio)
        checkpoint = self._checkpoint_of(newton.X, *newton.data, coef)
        self._iterate(*newton.resumed(start, self.tol, checkpoint, self.checkpoint_every), checkpoint)
        parameters = newton.solution
        self.coef_, self.intercept_ = parameters[:-1], float(parameters[-1])
        self.alpha_, self.has_offset_ = alpha, not (offset is None or (np.isscalar(offset) and offset == 0))
        if problem.theta:
            self.theta_ = problem.theta
        self._keep_statistics(problem, newton.last_hessian)
        if not alpha and (rows := problem.separated_rows(newton, self.loss_history_[0], self.tol)):
            warnings.warn(
                f"The features separate some rows from the others, so that {rows:,} or more are fitted as exactly 0 or "
                "1. Some coefficients then have no finite best value. Give alpha above 0, or merge rare levels.",
                PoorFitWarning,
                stacklevel=3,
            )
        return self

    def predict(self, X: Any, offset: Any = None, *, lazy: bool = False) -> Any:
        """The expected value for each row. A fit with an offset needs one here, where 0 gives the rate. With `lazy` the
        values stay on the workers, as a Dask array."""
        check_is_fitted(self, "coef_")
        self._check_offset(offset)
        X, offset = in_step(X, offset=offset)
        X = self._design(X)
        runner, stays = self._runner(self.optimize), lazy or current_client() is not None
        found = step_result(runner, scores, X, self.coef_, np.asarray(self.intercept_), lazy=stays)
        offset = per_row_or_constant(offset, "offset", X, 0.0)
        return as_asked(by_blocks(partial(_means, self._loss().link), found, offset), lazy)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The share of the deviance that is explained, against an intercept and the offset alone. For the gaussian
        family this is R²."""
        problem = self._fitted_problem(X, y, sample_weight, offset)
        fitted, mean = problem.run(total_loss, self._parameters), mean_of(problem.y, problem.weights)
        loss, link = problem.loss, LINKS[problem.loss.link]
        with np.errstate(all="ignore"):
            if offset is None or not np.isfinite(link.score(np.float64(mean))):
                losses = partial(_losses_at, loss, problem.theta, link.score(np.float64(mean)))
                null = mean_of(by_blocks(losses, problem.y, problem.weights), problem.weights)
            else:
                nothing = place(da.zeros((problem.X.shape[0], 1), chunks=(problem.X.chunks[0], 1)))
                alone = Regression(
                    problem.runner, nothing, loss, (problem.y, problem.weights, problem.offset), problem.theta, True
                )
                null = alone.run(total_loss, solved(alone.newton(0, 0), alone.start(), 1e-12))
            return float(1 - fitted / null) if null > 0 else float(fitted == 0)

    def std_errors(
        self, X: Any = None, y: Any = None, sample_weight: Any = None, offset: Any = None, *, robust: bool = False
    ) -> np.ndarray:
        """The coefficients' standard errors, after the intercept's if there is one.

        A fit without a penalty and with up to 500 coefficients keeps them. Otherwise give the training data again.
        `robust`, which also needs it, gives the sandwich estimate HC1.
        """
        check_is_fitted(self, "coef_")
        penalty = getattr(self, "alpha_", self.alpha)
        if penalty and self.l1_ratio:
            raise ValueError("An L1 penalty leaves no standard errors. Fit the chosen features without it.")
        errors: Any
        if X is not None:
            errors = self._errors(self._fitted_problem(X, y, sample_weight, offset), penalty, robust)[0]
        elif robust or (errors := getattr(self, "std_errors_", None)) is None:
            raise ValueError("These standard errors need the training data: give X, y, and any weights and offset")
        if np.isnan(errors).any():
            warnings.warn(
                f"The data does not determine {np.array(self._names)[np.isnan(errors)][:10].tolist()}, whose standard "
                "errors are NaN. Some columns are constant or follow from others, or there are too few rows.",
                PoorFitWarning,
                stacklevel=2,
            )
        return errors.copy()

    def summary(
        self, X: Any = None, y: Any = None, sample_weight: Any = None, offset: Any = None, *, robust: bool = False
    ) -> Any:
        """A data frame of the coefficients by name. Where `std_errors` has an answer, with those, their z and p values,
        and 95% intervals."""
        import pandas as pd

        check_is_fitted(self, "coef_")
        coef = np.roll(self._parameters, 1)[int(not self.fit_intercept) :]
        table = pd.DataFrame({"coef": coef}, self._names)
        if X is None and not robust and not hasattr(self, "std_errors_"):
            return table
        table["std_error"] = errors = self.std_errors(X, y, sample_weight, offset, robust=robust)
        reach, table["z"] = special.ndtri(0.975) * errors, table.coef / errors
        return table.assign(p_value=2 * special.ndtr(-abs(table.z)), lower=coef - reach, upper=coef + reach)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family != "gaussian"
        return tags

    @property
    def _parameters(self) -> np.ndarray:
        return np.append(self.coef_, self.intercept_)

    @property
    def _names(self) -> list[str]:
        return ["intercept"] * bool(self.fit_intercept) + self.feature_names_

    def _keep_statistics(self, problem: Regression, hessian: Hessian | None) -> None:
        statistics: tuple[float, ...]
        if self.alpha_ or len(self.coef_) > _ERRORS_UP_TO:
            degrees = problem.count - np.count_nonzero(self._parameters)
            statistics = degrees, *fit_statistics(problem, self._parameters, degrees)
        else:
            self.std_errors_, statistics = self._errors(problem, 0.0, False, hessian)
        self.df_resid_, self.deviance_, self.pearson_chi2_, self.dispersion_ = statistics

    def _errors(
        self, problem: Regression, penalty: float, robust: bool, hessian: Hessian | None = None
    ) -> tuple[np.ndarray, tuple[float, ...]]:
        """The standard errors, with the residual degrees of freedom, and `fit_statistics`."""
        errors, rank = unit_errors(problem, self._parameters, penalty, robust, hessian)
        statistics = fit_statistics(problem, self._parameters, degrees := problem.count - rank)
        factor = (problem.count / degrees if degrees > 0 else np.nan) if robust else statistics[-1]
        return errors * np.sqrt(factor), (degrees, *statistics)

    def _with_references(self, features: list[Feature]) -> list[Feature]:
        if self.drop_first not in (True, False, "auto"):
            raise ValueError(f"drop_first must be True, False or 'auto', not {self.drop_first!r}")
        categories = [n for n, feature in enumerate(features) if feature.levels is not None]
        if self.drop_first == "auto":  # without an intercept, the first category's levels stand in for it
            dropped = categories[int(not self.fit_intercept) :] if np.array_equal(self.alpha, 0) else []
        else:
            dropped = categories * bool(self.drop_first)
        return [feature._replace(skipped=int(n in dropped)) for n, feature in enumerate(features)]

    def _saved_parameters(self) -> dict[str, Any]:
        """The parameters as they are saved. A splitter cannot be kept, and a fitted model does not need it."""
        return super()._saved_parameters() | ({} if np.isscalar(self.cv) else {"cv": 5})

    def _alphas(self) -> np.ndarray | None:
        """The penalties: one, or some to choose from, or None for a path of our own."""
        if isinstance(self.alpha, str) and self.alpha == "cv":
            return None
        if not np.ndim(self.alpha):
            self._check("alpha")
        alphas = np.asarray(self.alpha)
        if (
            alphas.dtype.kind not in "iuf"
            or alphas.ndim > 1
            or not (alphas.size and (np.isfinite(alphas) & (alphas >= 0)).all())
        ):
            raise ValueError(f"alpha must be a number, 0 or more, a list of such, or 'cv', not {self.alpha!r}")
        return alphas

    def _check_offset(self, offset: Any) -> None:
        if offset is None and getattr(self, "has_offset_", False):
            raise ValueError(
                "The fit had an offset, and this call has none. Give `offset`, or offset=0 for the rate. For "
                "scikit-learn's search tools, call sklearn.set_config(enable_metadata_routing=True), and on the model "
                "set_fit_request(offset=True), set_score_request(offset=True) and set_predict_request(offset=True). "
                "Leave their `scoring` out: it cannot pass an offset, and neither can cross_val_predict."
            )

    def _fitted_problem(self, X: Any, y: Any, sample_weight: Any, offset: Any) -> Regression:
        check_is_fitted(self, "coef_")
        self._check_offset(offset)
        X, y, sample_weight, offset = in_step(X, y=y, sample_weight=sample_weight, offset=offset)
        return self._problem(X, y, sample_weight, offset, reset=False)

    def _problem(self, X: Any, y: Any, sample_weight: Any, offset: Any, reset: bool) -> Regression:
        loss, runner = self._loss(), self._runner(self.optimize)
        X, weights = self._weighted(X, sample_weight, reset)
        X = runner.sharded_as_tasks(X)
        weights = cut_like(X, weights)
        if loss.power is None:
            y, weights = self._binomial_targets(y, X, weights, reset)
        rows = self._targets(y, X, weights), weights, per_row_or_constant(offset, "offset", X, 0.0, weights)
        theta = float(getattr(self, "theta_", 1.0 if self.theta == "auto" else self.theta))
        return Regression(
            runner, X, loss, rows, theta if self.family == "negative_binomial" else None, self.fit_intercept
        )

    def _loss(self) -> Deviance:
        self._check_choice("family", POWERS)
        if self.link is not None:
            self._check_choice("link", ("auto", *LINKS))
        power: Any = POWERS[self.family]
        if self.family == "tweedie":
            self._check("power", -np.inf)
            if 0 < (power := self.power) < 1:
                raise ValueError(f"No tweedie distribution has a power between 0 and 1, as {power} is")
        usual = "logit" if power is None else "identity" if power <= 0 else "log"
        return Deviance(power, usual if self.link in ("auto", None) else str(self.link))

    def _binomial_targets(self, y: Any, X: Any, weights: Any, reset: bool) -> tuple[Any, Any]:
        """Each row's share of successes, and its weight times its trials."""
        if columns := count_columns(y):
            shares, trials = shares_and_trials(*(per_row(column, "y", X, weights=weights) for column in columns))
            if not (weights := weights * trials).any():
                raise ValueError("y counts no successes and no failures")
            return shares, weights
        y = as_vector(y)
        if reset and (words := two_words(y, weights)) is not None:
            self.classes_ = words
        return as_numbers(y, getattr(self, "classes_", None), weights), weights

    def _targets(self, y: Any, X: Any, weights: Any) -> Any:
        y, power = per_row(y, "y", X, weights=weights), self._loss().power
        if power is None:
            outside, allowed = (y < 0) | (y > 1), "between 0 and 1"
        else:
            outside, allowed = ((y <= 0), "positive") if power >= 2 else ((y < 0) & (power > 0), "non-negative")
        if (outside := outside & (weights > 0)).any():
            first = compute(y[outside])[0][0]
            raise ValueError(f"y is out of the {self.family} family's range: it must be {allowed}, but has {first:g}")
        return y
