"""Pieces of HTML. All text is escaped here."""

from collections.abc import Iterable, Sequence
from html import escape

_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; max-width: 1400px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 2em; border-bottom: 1px solid #ddd }
p { max-width: 80ch }
svg { max-width: 100%; height: auto }
.table { overflow-x: auto }
table { border-collapse: collapse; margin: 1em 0; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25em .55em; text-align: right; border-bottom: 1px solid #e6e6e6 }
th { vertical-align: bottom; border-bottom-color: #888 }
td { white-space: nowrap }
td[colspan] { white-space: normal; color: #666 }
th:first-child, td:first-child, td[colspan] { text-align: left }
tr.ours { font-weight: 600; background: #f4f4f4 }
"""


def document(title: str, parts: Iterable[str]) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    body = "\n".join([tag("h1", title), *parts])
    return f'<!doctype html>\n<html lang="en"><head>{head}{tag("title", title)}<style>{_CSS}</style></head>\n<body>{body}</body></html>\n'  # noqa: E501


def tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], bold: str = "") -> str:
    """The last cell of a short row spans the rest. Rows that start with `bold` stand out."""
    lines = ["<tr>" + "".join(tag("th", head) for head in heads) + "</tr>"]
    for row in rows:
        span = f' colspan="{len(heads) - len(row) + 1}"' if len(row) < len(heads) else ""
        cells = "".join(tag("td", cell) for cell in row[:-1]) + f"<td{span}>{escape(row[-1])}</td>"
        lines.append(('<tr class="ours">' if row[0] == bold else "<tr>") + cells + "</tr>")
    return '<div class="table"><table>' + "\n".join(lines) + "</table></div>"
