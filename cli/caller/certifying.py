"""What `zoracle certify` writes and prints."""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...client import RemoteModel
from ...client.data import Rows
from ...core.checkpoint import Checkpoint
from ...defense import Certificates
from ...defense.counting import deciding_votes
from ...defense.fidelity import fidelity
from ...protos.errors import BadFile, InvalidArgument
from .. import output

_RESULTS = _JSON, _TABLE, _CURVE, _PICTURE = "certificates.json", "certificates.csv", "curve.png", "denoised.png"
UNDEFENDED = "undefended"


class Folder:
    """The results of one certification. With no path, nothing is written."""

    def __init__(self, path: Path | None, force: bool, baselines: Sequence[str], plugged: bool) -> None:
        self._path, self._force, self._psnr = path, force, dict[str, float | None]()
        if UNDEFENDED in baselines and not plugged:
            raise InvalidArgument("--baseline undefended is the model without --plugin, and no plugin is given")
        files = {name: Path(name) / _JSON if Path(name).is_dir() else Path(name) for name in baselines}
        self.baselines = {name: Certificates.load(file) for name, file in files.items() if name != UNDEFENDED}
        if path is None:
            return
        output.require_folder(path)
        for name in _RESULTS if path.is_dir() else ():
            output.require_writable(path / name, force or (path / "votes").exists(), files.values())

    def write(self, found: Certificates, model: RemoteModel, rows: Rows) -> None:
        if self._path is not None:
            if (self._path / _JSON).exists() and not self._force:
                output.say(f"this run went on from the votes in {self._path}, so it replaces the results there")
            found.save(self._path / _JSON)
            found.write_csv(self._path / _TABLE)
        seen = fidelity(model, rows, found.rows, found.terms.input, found.terms.sigma)
        self._psnr = {"psnr": seen.denoised}
        if self._path is not None:
            seen.plot().savefig(self._path / _PICTURE)
        for name, other in self.baselines.items():
            if other.terms.data != found.terms.data:
                output.say(f"the baseline {name} is of other rows than these, so the two do not compare exactly")
        self.draw(found)

    def summary(self, found: Certificates) -> dict[str, Any]:
        whole = {"rows": len(found.labels), "abstained": found.abstained, "evaluations": _spent(found, self.baselines)}
        others = {name: _scores(each, found.terms.radii) for name, each in self.baselines.items()}
        rest = {"baselines": others, "terms": asdict(found.terms), "out": self._path}
        return whole | _scores(found, found.terms.radii) | self._psnr | rest

    def draw(self, found: Certificates) -> None:
        if self._path is not None:
            found.plot(self.baselines, self._path.resolve().name).savefig(self._path / _CURVE)


def votes_file(folder: Path | None, beside: Certificates | None = None) -> Path | None:
    """A baseline's votes are those that were bought on the terms of the run that it stands `beside`, if any were."""
    if folder is None or beside is None:
        return folder and folder / "votes"
    terms = deciding_votes(beside.terms)
    del terms["plugin"]
    for file in sorted(folder.glob(f"{UNDEFENDED}-*.votes")):
        with contextlib.suppress(BadFile):
            if (saved := Checkpoint.at(file, "tally")) and terms.items() <= saved.fields["terms"].items():
                return file
    return folder / f"{UNDEFENDED}-{hashlib.sha256(json.dumps(terms).encode()).hexdigest()[:8]}.votes"


def text(found: Certificates, baselines: Mapping[str, Certificates]) -> str:
    terms = found.terms
    lines: dict[str, Any] = {"radius": "".join(f"{radius:>8g}" for radius in terms.radii)}
    for name, each in {"": found, **baselines}.items():
        name += f" at sigma {each.terms.sigma:g}" * (each.terms.sigma != terms.sigma)
        for kind, shares in _scores(each, terms.radii).items():
            if shares and (not name or kind == "accuracy" or each.targets is None):
                lines[f"{kind}, {name}" if name else kind] = "".join(f"{share:8.1%}" for share in shares.values())
    lines |= {"rows": len(found.labels), "abstained": f"{found.abstained:.1%}"}
    lines["evaluations"] = _spent(found, baselines)
    lines |= {"model": f"{terms.model}, version {terms.version}", "plugin": terms.plugin and terms.plugin[:16]}
    settings = f"sigma {terms.sigma:g}, n {'at most ' * terms.sequential}{terms.n:,}, alpha {terms.alpha:g}"
    return output.table(lines | {"noise": settings, "units": terms.units})


def _spent(found: Certificates, baselines: Mapping[str, Certificates]) -> int:
    """The undefended baseline is bought by the same command; the others were read from files."""
    return found.evaluations + (baselines[UNDEFENDED].evaluations if UNDEFENDED in baselines else 0)


def _scores(found: Certificates, radii: Sequence[float]) -> dict[str, dict[str, float] | None]:
    accuracy = None if found.targets is None else {f"{radius:g}": found.accuracy(radius) for radius in radii}
    return {"accuracy": accuracy, "certified": {f"{radius:g}": found.certified(radius) for radius in radii}}
