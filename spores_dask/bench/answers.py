"""A benchmark's results beside other results, in this run or in a saved one. A large sparse one stays sparse."""

import dataclasses
import datetime
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas

from ..api.checking import relative_error
from ..runtime.chunks import is_sparse, to_coo, to_numpy

_DENSE_CELLS = 2**22
_PROBES = (0.7, 1.9, 2.3)  # each weighs cell n by the cosine of n times this
_GROUPS = 127  # of cells that are summed apart, so that one cell's change is not lost in the rounding of all
_ROUGH = 0.05  # the least tolerance for the parameters of a model whose loss is compared
# An attribute that is all rounding if the data are centred, and the attribute that gives it a scale.
_OFFSETS = {"intercept_": "coef_", "mean_": "scale_"}
_SCALAR = numbers.Number | np.generic | str | bytes | datetime.date | datetime.timedelta
Fingerprint = dict[str, Any]


class _Part(NamedTuple):
    """An array of a benchmark's results."""

    name: str  # the way to it, such as ['scores'][0]
    values: Any  # real numbers
    dtype: str  # of the result itself. Text, dates and other objects are all "text".
    is_rough: bool = False  # it shows whether a commit has changed a model, and is too uncertain to judge a side


def answer_of(results: Sequence[Any]) -> list[Any]:
    """The arrays of numbers by which a benchmark's computed results are compared. They are copies, since the next call
    may fill the same arrays."""
    return [part.values.copy() for part in _parts(results) if not part.is_rough]


def has_model(results: Sequence[Any]) -> bool:
    return any(_is_model(item) for _, item in _items("", tuple(results)))


def _is_model(item: Any) -> bool:
    return hasattr(item, "get_params")


def _parts(results: Sequence[Any]) -> list[_Part]:
    items = _items("", results[0] if len(results) == 1 else tuple(results))
    return [part for name, item in items for part in _parts_of(name, item)]


def _items(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    """Yields what a container holds, with the way to each item. A list of numbers is one array."""
    if _is_model(result):
        yield name, result
    elif isinstance(result, Mapping):
        for key in sorted(result, key=str):
            yield from _items(f"{name}[{str(key)!r}]", result[key])
    elif isinstance(result, SimpleNamespace):
        yield from _items(name, vars(result))
    elif dataclasses.is_dataclass(result):
        yield from _items(name, {field.name: getattr(result, field.name) for field in dataclasses.fields(result)})
    elif isinstance(result, Set):
        yield from _items(name, sorted(result, key=str))
    elif isinstance(result, list) and all(isinstance(item, numbers.Number) for item in result):
        yield name, np.array(result)
    elif isinstance(result, list | tuple):
        for n, item in enumerate(result):
            yield from _items(f"{name}[{n}]", item)
    else:
        yield name, result


def _parts_of(name: str, item: Any) -> Iterator[_Part]:
    if isinstance(item, pandas.DataFrame | pandas.Series):
        yield from _parts_of(f"{name}.index", item.index)
        for label, column in item.items() if item.ndim == 2 else [(None, item)]:
            yield from _parts_of(name if label is None else f"{name}[{str(label)!r}]", column.to_numpy())
    elif isinstance(item, np.ma.MaskedArray):
        yield from _parts_of(name, item.filled(0))
        yield from _parts_of(f"{name}.mask", np.ma.getmaskarray(item))
    elif is_sparse(item) or isinstance(item, np.ndarray | pandas.Index | _SCALAR):
        yield from _array_parts(name, item if is_sparse(item) else np.asarray(item))
    elif _is_model(item):
        last = item.steps[-1][1] if hasattr(item, "steps") else item
        floats = (part.values.size for part in _model_parts(name, last) if part.dtype.startswith("float"))
        if hasattr(last, "predict") and not any(floats):
            raise TypeError(f"This {type(last).__name__} has no fitted arrays to compare. Return its predictions.")
        yield from _model_parts(name, item)
    elif item is not None:
        raise TypeError(
            f"This {type(item).__name__} cannot be compared. A benchmark may return arrays, numbers, text, data frames "
            "and fitted models, also in tuples, lists, sets, dicts and data classes."
        )


def _array_parts(name: str, array: Any) -> Iterator[_Part]:
    if array.dtype == object:
        array = pandas.Series(array.ravel(), dtype=object).infer_objects().to_numpy().reshape(array.shape)
    if array.dtype.kind in "biuf":
        yield _Part(name, array, array.dtype.name)
    elif array.dtype.kind == "c":
        yield _Part(f"{name}.real", array.real, array.dtype.name)
        yield _Part(f"{name}.imag", array.imag, array.dtype.name)
    elif array.dtype.names:
        for field in array.dtype.names:
            yield from _array_parts(f"{name}[{field!r}]", array[field])
    elif array.size and all(isinstance(cell, list | tuple | np.ndarray) for cell in array.flat):
        yield _Part(f"{name}.lengths", np.vectorize(len)(array), "int64")
        yield from _array_parts(name, np.fromiter((item for cell in array.flat for item in cell), object))
    else:
        yield _Part(name, as_numbers(array), "text")


def _model_parts(name: str, model: Any) -> Iterator[_Part]:
    """What is compared of a fitted model. Its factors could differ by a rotation, and its iterations by one."""
    fitted = {
        key: getattr(model, key)  # which fetches what the workers keep
        for key in sorted(vars(model))
        if key == "steps" or (key.endswith("_") and not key.startswith("_") and "n_iter" not in key)
    }
    for offset, scale in _OFFSETS.items():
        if fitted.get(offset) is not None and isinstance(fitted.get(scale), np.ndarray):
            fitted[offset] = np.append(fitted[offset], abs(fitted[scale]).max(initial=0))
    if hasattr(model, "singular_values_"):
        yield from _parts_of(f"{name}.singular_values_", np.asarray(model.singular_values_))
    elif hasattr(model, "loss_history_"):
        yield from _parts_of(f"{name}.loss_history_", np.asarray(model.loss_history_[-1:]))
    else:
        yield from (part for key, value in fitted.items() for part in _attribute_parts(f"{name}.{key}", value))
        return
    # Those are the same with the columns in another order, or the classes exchanged.
    for key, value in fitted.items():
        if isinstance(value, np.ndarray) and key.endswith(("factors_", "components_")):
            lengths = np.linalg.norm(value, axis=int(key.endswith("factors_")))
            yield _Part(f"{name}.{key}", lengths, value.dtype.name, is_rough=True)
        elif isinstance(value, np.ndarray) and key in ("coef_", "intercept_"):
            yield _Part(f"{name}.{key}", value, value.dtype.name, is_rough=True)


def _attribute_parts(name: str, value: Any) -> Iterator[_Part]:
    """The arrays and models in a model's attribute. A single number is mostly about the fit, such as its seconds."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        for n, item in enumerate(value):
            yield from _attribute_parts(f"{name}[{n}]", item)
    elif isinstance(value, np.ndarray) or is_sparse(value):
        yield from _parts_of(name, value)
    elif _is_model(value):
        yield from _model_parts(name, value)
    elif name.endswith(".tree_") and hasattr(value, "value"):
        yield from _parts_of(name, value.value)


def as_numbers(values: np.ndarray) -> np.ndarray:
    """Floats that change where the values do. Text, dates and other objects are hashed."""
    if values.dtype.kind in "biuf":
        return values.astype(float)
    if values.dtype.kind == "c":
        return (values.real + values.imag).astype(float)
    texts = np.fromiter(map(str, values.flat), object, values.size)
    return pandas.util.hash_array(texts).reshape(values.shape) / 2**64


def error_between(values: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative error of any result, as a number that JSON can hold."""
    if len(values) != len(expected):
        return 1e300
    errors = (relative_error(*_aligned(*pair)) for pair in zip(values, expected, strict=True))
    return min(max(errors, default=0), 1e300)


def fingerprint(results: Sequence[Any]) -> list[Fingerprint]:
    """A summary of each array of the results, which a change in any cell moves."""
    return list(map(_fingerprint, _parts(results)))


def _fingerprint(part: _Part) -> Fingerprint:
    if _stays_sparse(part.values):
        entries = to_coo(part.values)
        places, stored = np.append(entries.linear_loc(), -1), np.append(entries.data, entries.fill_value)
    else:
        stored = to_numpy(part.values).ravel()
        places = np.arange(len(stored))
    places, stored = places[stored != 0], stored[stored != 0]
    cells, shape = stored.astype(float), np.shape(part.values)
    hashes = pandas.util.hash_array(places + 2)  # that of 0 would be 0
    is_finite = np.isfinite(cells)
    largest = float(abs(cells[is_finite]).max(initial=0))
    scaled = np.nan_to_num(cells / (largest or 1), nan=2, posinf=3, neginf=-3)
    signed = np.where(hashes >> np.uint64(63), scaled, -scaled)
    is_exact = not part.dtype.startswith(("float", "complex"))
    return {
        "name": part.name,
        "dtype": part.dtype,
        "shape": list(shape),
        "largest": largest,
        "norm": float(np.linalg.norm(scaled)),
        "sums": [float(np.cos(probe * places) @ scaled) for probe in _PROBES],
        "nonzeros": len(cells),
        "groups": np.bincount(places % _GROUPS, signed, min(math.prod(shape), _GROUPS)).tolist(),
        "hash": _hash(stored, hashes) if is_exact else None,
        "non_finite": _hash(scaled[~is_finite], hashes[~is_finite]),
        "least_tolerance": _ROUGH * part.is_rough,
    }


def _hash(cells: np.ndarray, hashes_of_places: np.ndarray) -> str:
    return f"{int(pandas.util.hash_array(cells) @ hashes_of_places):x}"


def differences(old: list[Fingerprint], new: list[Fingerprint], tolerance: float, exact: bool) -> Iterator[str]:
    """Says how the results with these fingerprints differ. With `exact`, whole numbers and text have no tolerance.
    Fingerprints of format version 3 have only a shape and sums."""
    before, after = ([part.get("name") for part in answer] for answer in (old, new))
    if len(old) != len(new) or (before != after and None not in before + after):
        lost, gained = ([name for name in a if name and name not in b] for a, b in ((before, after), (after, before)))
        said = [f"{verb} {', '.join(names[:5])}" for verb, names in (("lost", lost), ("gained", gained)) if names]
        yield f"the answer {' and '.join(said) or 'has other parts, or another order'}"
        return
    for a, b in zip(old, new, strict=True):
        subject, has_both = f"the answer{b.get('name', '')}", "dtype" in a and "dtype" in b
        if a["shape"] != b["shape"]:
            yield f"{subject} changed its shape: {tuple(a['shape'])} > {tuple(b['shape'])}"
        elif has_both and a["dtype"] != b["dtype"]:
            yield f"{subject} changed its type: {a['dtype']} > {b['dtype']}"
        elif has_both and exact and a["hash"] != b["hash"]:
            yield f"{subject} has other values"
        elif has_both and a["non_finite"] != b["non_finite"]:
            yield f"{subject} has NaN or infinity in other cells"
        elif (change := distance(a, b)) > max(tolerance, a.get("least_tolerance", 0)):
            yield f"{subject} changed by about {change:.1e} of its size"


def distance(a: Fingerprint, b: Fingerprint) -> float:
    """The approximate difference between two arrays of one shape, over their largest value."""
    measures = [
        abs(a["largest"] - b["largest"]) / (max(a["largest"], b["largest"]) or 1),
        math.dist(a["sums"], b["sums"]) / (max(a["norm"], b["norm"]) or 1),
    ]
    if "groups" in a and "groups" in b:
        # Rounding adds up as the root of a group's cells, and a few groups have thrice the usual error.
        cells = math.ceil(max(a["nonzeros"], b["nonzeros"]) / _GROUPS)
        noise = max(1, min(cells, 3 * math.sqrt(cells)))
        measures += [abs(x - y) / noise for x, y in zip(a["groups"], b["groups"], strict=True)]
    return max(measures)


def _stays_sparse(value: Any) -> bool:
    return is_sparse(value) and math.prod(value.shape) > _DENSE_CELLS


def _aligned(*pair: Any) -> list[np.ndarray]:
    """The values of two arrays, cell by cell. Large sparse ones give the cells that either stores, and one that neither
    does."""
    if not all(map(_stays_sparse, pair)) or pair[0].shape != pair[1].shape:
        return list(map(to_numpy, pair))
    entries = list(map(to_coo, pair))
    places = np.union1d(*(array.linear_loc() for array in entries))
    cells = [np.full(len(places) + 1, array.fill_value) for array in entries]
    for array, values in zip(entries, cells, strict=True):
        values[places.searchsorted(array.linear_loc())] = array.data
    return cells
