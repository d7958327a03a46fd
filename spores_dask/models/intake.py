"""How a recommender takes in entries, and checks that later ones line up with those of its fit."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..io.arrays import as_rows
from ..io.tables import frame_table, is_frame
from ..io.triplets import Triplets
from .base import Model
from .interactions import Names, as_list, as_triplets, is_matrix
from .pairing import check_order


class Intake(Model):
    feedback: str
    columns: Any
    user_ids_: np.ndarray
    item_ids_: np.ndarray

    def _triplets(self, table: Any, y: Any = None, reset: bool = False) -> Triplets:
        """A table's triplets. Unless `reset`, they have to line up with the fit's."""
        columns = self.columns if reset else self._columns_in(table)
        if y is not None:
            if not isinstance(table, pd.DataFrame) or (self.columns is None and table.shape[1] != 2):
                raise ValueError("With y, the table must be a pandas frame of only users and items. Or leave y out.")
            check_order(table=table, y=y)
            table = (table if columns is None else table[list(columns[:2])]).assign(rating=np.asarray(y))
            columns = None if columns is None else list(table.columns)
        if is_matrix(table) and not reset and not (self._users.are_positions and self._items.are_positions):
            raise ValueError("A matrix has positions, and the model has ids. Give a table, or (matrix, users, items).")
        triplets, has_values = as_triplets(table, columns, self._duplicates)
        self._check_rated(has_values)
        return triplets

    def _columns_in(self, table: Any) -> Any:
        """A data frame that has the fit's columns is read by their names, wherever they stand."""
        known = list(map(str, getattr(self, "column_names_", ())))
        names = (frame_table(table).names or ()) if is_frame(table) else ()
        present = [name for name in known if name in names]
        return present if known and (present == known or (present == known[:2] and len(names) == 2)) else self.columns

    def _news(self, given: Any, user: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The users, items and values of a table, or of one user's items."""
        if isinstance(given, pd.Series):
            raise TypeError(
                "A series may hold ratings by item, or items. Give `ratings.to_dict()` for the first, and "
                "`ratings.tolist()` for the second."
            )
        if isinstance(given, list | set):
            self._check_rated(False)
            given = dict.fromkeys(given, 1)
        if not isinstance(given, Mapping):
            matrix, users, items = self._triplets(given)
            cells = as_rows(matrix).tocoo()
            return users[cells.row], items[cells.col], cells.data.astype(float)
        if len(user) != 1:
            raise ValueError("A dict or a list is for one user. For several, give a table of users, items and values.")
        return np.repeat(user, len(given)), as_list(given.keys()), np.array(list(given.values()), float)

    def _check_rated(self, has_values: bool) -> None:
        if self.feedback == "explicit" and not has_values:
            raise ValueError("These entries have no ratings, which explicit feedback needs")

    def _check_values(self, low: float, high: float) -> None:
        if not np.isfinite([low, high]).all():
            raise ValueError("The values contain NaN or infinity")
        if self.feedback == "implicit" and low < 0:
            raise ValueError(
                f"Implicit feedback is counts, but one value is {low:g}. Ratings need feedback='explicit'."
            )

    @property
    def _duplicates(self) -> str:
        return "sum" if self.feedback == "implicit" else "mean"

    @cached_property
    def _users(self) -> Names:
        return Names(self.user_ids_)

    @cached_property
    def _items(self) -> Names:
        return Names(self.item_ids_)
