"""What a model keeps of the file that it was fitted to, so that the command line can speak in that file's terms."""

from typing import NamedTuple

import numpy as np


class Source(NamedTuple):
    """What is known of the data that a model was fitted to. A field is None if it is not known. The model keeps each as
    a fitted attribute, such as `row_ids_`."""

    row_ids: np.ndarray | None = None  # the id of the row at each position
    col_ids: np.ndarray | None = None
    id_columns: np.ndarray | None = None  # the two columns of the table that held those ids
    zero_based: bool | None = None  # whether svmlight's feature indices counted from 0
    file_format: str | None = None
