"""The parts of a self-contained HTML report."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.figure import Figure

PLOT_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
table { border-collapse: collapse } img { max-width: 100% }
td, th { padding: .2rem 1.5rem .2rem 0; text-align: left; border-bottom: 1px solid #ddd; overflow-wrap: break-word }
"""


def page(title: str, body: str) -> str:
    """`body` is HTML already."""
    name = html.escape(title)
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{name}</title><style>{_STYLE}</style>'
    return f"{head}<h1>{name}</h1>{body}</html>"


def table(rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(str(cell))}" for cell in cells)

    return f"<table>{row('th', headings) * bool(headings)}{''.join(row('td', cells) for cells in rows)}</table>"


def image(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return f'<img alt="{figure.get_label()}" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'
