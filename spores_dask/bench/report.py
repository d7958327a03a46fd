"""A run as one HTML page that needs nothing else."""

import base64
import io
from collections.abc import Iterator
from html import escape
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ..atomic import write_atomically
from .results import (
    STAGE_HEADINGS,
    STAGE_NOTE,
    Run,
    conditions,
    save_run,
    short_commit,
    stage_rows,
    summary,
    table_rows,
    times,
    title,
    training_rows,
)
from .runner import SIDES

_SIDE_NAMES = {"baseline": "stock Dask", "optimized": "optimized"}
_STYLE = (
    "body{font:15px sans-serif;max-width:80em;margin:2em auto;padding:0 1em}"
    "td,th{padding:.2em .8em;text-align:left}tr:nth-child(even){background:#f2f2f2}pre{overflow:auto}"
    "img{max-width:100%}th,td+td:not(:last-child){white-space:nowrap}td{vertical-align:top;min-width:4em}"
    "summary{font-weight:bold;margin:.8em 0}pre{font-size:13px}"
)


def save_with_page(run: Run, prefix: str) -> None:
    save_run(run, prefix + ".json")
    with write_atomically(prefix + ".html", overwrite=True) as file:
        file.write(page(run).encode())


def page(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    commit = f", commit {short_commit(run)}" if run["commit"] else ""
    about = f"{conditions(run)}. {run['date'].replace('T', ' ')}{commit}. {versions}."
    plans = (
        f"<details{' open' * (row['suite'] not in ('expressions', 'fits'))}><summary>{escape(title(row))}</summary>"
        f"{_table([STAGE_HEADINGS, *stage_rows(row)]) * bool(row['stages'])}<pre>{escape(row['plan'])}</pre></details>"
        for row in run["rows"]
        if "plan" in row
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><link rel="icon" href="data:,">'
        "<title>spores-dask benchmarks</title>"
        f"<style>{_STYLE}</style><h1>spores-dask benchmarks</h1>"
        f"<p>{escape(about)}{'' if run['complete'] else ' The run was interrupted.'}</p>"
        f"{_table(table_rows(run))}<p>Where a cell has two figures, the first is stock Dask's.</p>"
        f"{''.join(f'<p>{escape(line)}</p>' for line in summary(run))}"
        f"{_table(training_rows(run))}{''.join(_image(*figure) for figure in figures(run))}"
        f"<h2>Stages and plans</h2><p>{STAGE_NOTE}</p>{''.join(plans)}</html>"
    )


def _table(rows: list[tuple[str, ...]]) -> str:
    """An HTML table. The first row has the headings."""
    tags = ("td" if n else "th" for n in range(len(rows)))
    lines = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=True))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def figures(run: Run) -> Iterator[tuple[str, Figure]]:
    rows = [row for row in reversed(run["rows"]) if "failed" not in row]
    if compared := [row for row in rows if row["speedup"]]:
        figure, axes = _bars(compared, "times as fast as the same source on stock Dask")
        axes.bar_label(
            axes.barh(range(len(compared)), [row["speedup"] - 1 for row in compared], left=1),
            [times(row["speedup"]) for row in compared],
            padding=3,
        )
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(x=0.12)
        yield "Speed-up", figure
    if rows:
        figure, axes = _bars(rows, "peak memory of all workers, MiB")
        for side, shift, colour in zip(SIDES, (0.2, -0.2), ("grey", "C0"), strict=True):
            peaks = [row[side].get("peak_memory", 0) / 2**20 for row in rows]
            axes.barh([n + shift for n in range(len(rows))], peaks, 0.4, label=_SIDE_NAMES[side], color=colour)
        figure.legend(loc="outside upper right", ncols=2)
        yield "Memory", figure
    if run["scaling"]:
        figure = Figure((8, 3.5), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "times the base size", "ylabel": "seconds, masked ALS gradient"})
        for dimension in dict.fromkeys(point["dimension"] for point in run["scaling"]):
            points = [point for point in run["scaling"] if point["dimension"] == dimension]
            axes.loglog([p["factor"] for p in points], [p["seconds"] for p in points], "o-", label=dimension)
        axes.legend()
        yield "Scaling", figure


def _bars(rows: list[dict[str, Any]], label: str) -> tuple[Figure, Any]:
    figure = Figure((8, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": label})
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows], parse_math=False)
    return figure, axes


def _image(name: str, figure: Figure) -> str:
    figure.savefig(data := io.BytesIO(), format="png", dpi=110)
    return f'<h2>{name}</h2><img alt="{name}" src="data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}">'
