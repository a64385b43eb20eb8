"""Users' text in CSV files."""


def inert(cell: object) -> object:
    """A spreadsheet would run a cell that looks like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
