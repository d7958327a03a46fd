"""`Join`: data frames and the keys that tie them, as the X of a linear model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Join:
    """The rows of `facts`, each with the columns of the rows that its keys name in other tables. It is never merged.

    The key columns are no features. A key that its table lacks is an error, and so is one that it has twice.

    Args:
        facts: A data frame of pandas, polars or Dask.
        tables: For each key column of `facts`, its table: a data frame that fits in memory, or another `Join`. A table
            has its keys in a column of the same name, or else in its index, which needs a name if it is of integers.
    """

    facts: Any
    tables: Mapping[Any, Any]
