"""The flags that set a model's parameters. One that is not given leaves the model's own default."""

import argparse
from typing import Any, NamedTuple

from .options import positive


class Flag(NamedTuple):
    names: str
    kind: Any  # what reads its value, or the value of a flag that takes none
    help: str
    parameter: str | None = None


class Kind(NamedTuple):
    name: str  # of the class
    purpose: str
    flags: list[Flag]


def _number_or(word: str) -> Any:
    def number(text: str) -> float | str:
        return text if text == word else float(text)

    return number


def _rank(default: int) -> Flag:
    return Flag("--n-components --rank", positive, f"the rank (default: {default})")


_SEED = Flag("--random-state --seed", int, "seeds what is drawn")
_MAX_ITER = Flag("--max-iter", positive, "the most iterations")
_DTYPE = Flag("--dtype", str, "float64, or float32, which is faster and the default for implicit feedback")
_LOOP = [_MAX_ITER, _DTYPE, Flag("--tol", float, "the share of the loss at which to stop; 0 runs every iteration")]
_L1 = Flag("--l1-ratio", float, "the share of the penalty that is L1 (default: 0)")
_CLASSIFYING = [
    Flag("--C -C", float, "the weight of the loss against the penalty (default: 1)"),
    Flag("--balanced", "balanced", "give each class the same total weight", "class_weight"),
    *_LOOP,
]
KINDS = {
    "recommender": Kind(
        "Recommender",
        "recommend items, or predict ratings, with regularisation that it chooses",
        [
            Flag("--feedback", str, "implicit to rank items (the default), or explicit to predict ratings"),
            _rank(32),
            Flag("--reg", float, "the weight of the factors' penalty (default: chosen)"),
            Flag("--alpha", float, "the confidence that a typical value adds (default: chosen)"),
            Flag("--bias-reg", float, "the weight of the biases' penalty (default: chosen)"),
            _SEED,
            _MAX_ITER,
            _DTYPE,
        ],
    ),
    "als": Kind(
        "ALS",
        "factor ratings, by alternating least squares",
        [
            _rank(10),
            Flag("--feedback", str, "explicit for ratings (the default), or implicit for counts"),
            Flag("--alpha", float, "the confidence that one count adds (default: 1)"),
            Flag("--reg", float, "the weight of the L2 penalty (default: 0.3)"),
            Flag("--penalty", str, "plain, weighted, or auto (the default)"),
            Flag("--biases", True, "add the mean, and a bias for each row and column"),
            Flag("--bias-reg", float, "the weight of the biases' penalty (default: 3)"),
            _SEED,
            *_LOOP,
        ],
    ),
    "pnmf": Kind(
        "PNMF",
        "factor counts into non-negative parts",
        [
            _rank(10),
            Flag("--init", str, "random (the default) or nndsvda"),
            Flag("--alpha-w", float, "the weight of the rows' penalty (default: 0)", "alpha_W"),
            Flag("--alpha-h", float, "that of the columns' (default: the same)", "alpha_H"),
            _L1,
            _SEED,
            *_LOOP,
        ],
    ),
    "pca": Kind(
        "PCA",
        "principal components",
        [
            _rank(2),
            Flag("--no-center", False, "a truncated SVD", "center"),
            Flag("--scale", True, "divide each column by its standard deviation"),
            Flag("--whiten", True, "give each projection a variance of 1"),
            _DTYPE,
        ],
    ),
    "glm": Kind(
        "GLM",
        "a generalized linear model",
        [
            Flag(
                "--family",
                str,
                "gaussian (the default), binomial, poisson, negative_binomial, gamma, inverse_gaussian or tweedie",
            ),
            Flag("--link", str, "identity, log, sqrt, inverse, inverse_squared, logit, probit or cloglog"),
            Flag("--alpha", _number_or("cv"), "the weight of the penalty (default: 0), or cv to choose it"),
            _L1,
            Flag("--power", float, "of the tweedie family (default: 1.5)"),
            Flag("--theta", _number_or("auto"), "of the negative binomial (default: 1), or auto to estimate it"),
            *_LOOP,
        ],
    ),
    "l2svm": Kind("L2SVM", "a linear support vector machine", _CLASSIFYING),
    "mlr": Kind("MLR", "multinomial logistic regression", _CLASSIFYING),
}
_DEPENDENT = ("alpha", "feedback", "implicit"), ("power", "family", "tweedie"), ("theta", "family", "negative_binomial")


def add_parameters(parser: Any, kind: str) -> None:
    for names, value, text, parameter in KINDS[kind].flags:
        how = {"type": value} if callable(value) else {"action": "store_const", "const": value}
        parser.add_argument(*names.split(), dest=parameter, help=text, default=argparse.SUPPRESS, **how)


def model_of(kind: str, options: argparse.Namespace) -> Any:
    from .. import models

    model = getattr(models, KINDS[kind].name)()
    known = model.get_params().keys() - {"columns", "categorical"}  # those flags are for reading the file
    model.set_params(**{key: value for key, value in vars(options).items() if key in known})
    for option, other, needed in _DEPENDENT:
        if option in options and model.get_params().get(other, needed) != needed:
            raise ValueError(f"--{option} has no effect without --{other} {needed}")
    return model
