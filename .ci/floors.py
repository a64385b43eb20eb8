"""Print pyproject.toml's lower bounds as exact pins, one a line, for `pip install --constraint`."""

import re
import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
# A constraint may not name an extra, as psycopg[binary] does.
pins = {re.sub(r"\[.*?\]", "", line).replace(">=", "==") for line in requirements if ">=" in line}
print(*sorted(pins), sep="\n")
