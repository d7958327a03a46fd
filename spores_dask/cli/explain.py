"""Show the plan for a workload, or for an expression over named files."""

import argparse
import re
from collections.abc import Iterator
from typing import Any

import dask.array as da
from dask.array.core import Array

from ..api.explanation import explain
from ..atomic import check_outputs, write_atomically
from ..bench.cases import CASES, arrays_of
from ..bench.data import SIZES, Operands
from ..cluster.connections import connected
from ..io.files import ReadOptions, load
from .formulas import build
from .options import add_overwrite, add_reading, add_scheduler, reading

_WORKLOADS = {name.lower(): case for name, case in CASES.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        metavar="WORKLOAD|EXPRESSION",
        help=f"one of {', '.join(_WORKLOADS)}; or text such as '((X - U @ V.T)**2).sum()'",
    )
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="for a workload, an optional FILE; for an expression, NAME=FILE, or NAME=1000x20 for a dense array",
    )
    parser.add_argument("--size", choices=SIZES, default="quick", help="of a workload's data, if there is no file")
    parser.add_argument("--relational", action="store_true", help="also show the relational form")
    parser.add_argument("--dot", metavar="PATH", help="also write the stages as a Graphviz file")
    add_reading(parser, "a table's row id, column id and value")
    add_overwrite(parser)
    add_scheduler(parser)


def run(options: argparse.Namespace) -> None:
    check_outputs([options.dot], [given.split("=", 1)[-1] for given in options.inputs], options.overwrite)
    with connected(options.scheduler):
        if (case := _WORKLOADS.get(options.what.lower())) is not None:
            if len(options.inputs) > 1:
                raise ValueError("A workload takes one file")
            if options.inputs:
                operands = Operands.read(options.inputs[0], **reading(options)._asdict())
            else:
                operands = Operands.generate(SIZES[options.size])
            plan = explain(*arrays_of(case.expression, operands), names=vars(operands))
        elif options.what.isidentifier() and not options.inputs:
            raise ValueError(f"{options.what!r} is not a workload. There are: {', '.join(_WORKLOADS)}")
        else:
            arrays = dict(_named_arrays(options.inputs, reading(options)))
            plan = explain(build(options.what, arrays), names=arrays)
    print(plan, *[plan.relational()] * options.relational, sep="\n")
    if options.dot:
        with write_atomically(options.dot, options.overwrite) as file:
            file.write(plan.graph().source.encode())


def _named_arrays(inputs: list[str], options: ReadOptions) -> Iterator[tuple[str, Array]]:
    for given in inputs:
        name, _, source = given.partition("=")
        if not name.isidentifier() or not source:
            raise ValueError(f"{given!r} is not NAME=FILE or NAME=ROWSxCOLUMNS")
        shape: Any = re.fullmatch(r"\d{1,10}(x\d{1,10})*", source) and tuple(map(int, source.split("x")))
        yield name, da.random.default_rng().random(shape) if shape else load(source, "auto", options).matrix
