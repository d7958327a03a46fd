"""How the masked ALS gradient's time grows along one dimension of the problem."""

from typing import Any

from ..cluster.connections import current_client
from ..cluster.timing import let_cluster_forget, timed_median
from .cases import CASES
from .data import Operands, Size
from .meters import metered

CASE = "als_masked_gradient"
DIMENSIONS = ("entries", "rank", "density", "chunks")
FACTORS = (0.25, 1, 4)


def scaled(size: Size, dimension: str, factor: float) -> Size:
    """The size with one dimension multiplied by the factor. More entries come with more rows, and more density with the
    same shape."""
    if dimension == "rank":
        return size._replace(rank=round(size.rank * factor))
    if dimension == "chunks":
        return size._replace(chunks=(round(size.chunks[0] / factor**0.5), round(size.chunks[1] / factor**0.5)))
    return size._replace(
        entries=round(size.entries * factor),
        rows=round(size.rows * (factor if dimension == "entries" else 1)),
    )


def measure_point(size: Size, dimension: str, factor: float, repeats: int) -> dict[str, Any]:
    operands = Operands.generate(scaled(size, dimension, factor))
    seconds = timed_median(lambda: CASES[CASE].run(operands, True), repeats)
    let_cluster_forget()
    measures = metered(lambda: CASES[CASE].run(operands, True), current_client())[-1]
    return {"dimension": dimension, "factor": factor, "seconds": seconds, **measures}
