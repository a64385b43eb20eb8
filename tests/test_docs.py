"""The docs against the product.

A page's blocks of `python` and `sh` run in order, beside the files of examples/digits.py. A block that begins with the
comment `# NAME` is saved as that file, and a TOML one must pass `check`. Commands in plain blocks are too long, or need
what is not here, so they are only parsed.
"""

import contextlib
import re
import runpy
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import typer
from services import free_port

from zoracle.cli import options
from zoracle.cli.main import app
from zoracle.client import RemoteModel
from zoracle.core.losses import LOSSES
from zoracle.oracle import check, serve, settings

ROOT = Path(__file__).parents[1]
FILES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = {file.relative_to(ROOT).as_posix(): file.read_text("utf-8") for file in FILES}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def lines(block):
    return filter(None, (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()))


def runnable(text):
    return [(kind, block) for kind, block in BLOCK.findall(text) if kind]


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if runnable(text)])
def test_the_code_runs(page, zoracle, samples, certificates, tmp_path, monkeypatch):
    for folder in (samples, certificates):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # Every address, whatever its host, becomes a free port of this machine.
    ports, scope = {}, {"__name__": "__main__"}
    text = re.sub(r"[\w.]+:(50\d{3})\b", lambda at: f"127.0.0.1:{ports.setdefault(at[1], free_port())}", PAGES[page])

    with contextlib.ExitStack() as servers, mock.patch.dict(LOSSES):  # a page may add a loss
        background = lambda source, given, *_: servers.enter_context(serve(source, **given))  # noqa: E731
        monkeypatch.setattr("zoracle.cli.owner.running.run", background)
        for kind, block in runnable(text):
            if named := re.match(r"# (\S+)\n", block):
                Path(named[1]).write_text(block)
            if kind == "toml":
                assert check(named[1]).problems == []
            elif kind == "python":
                exec(compile(block, page, "exec"), scope)
            for program, *words in lines(block) if kind == "sh" else ():
                words, file = (words[:-2], words[-1]) if ">" in words else ([w for w in words if w != "&"], None)
                status, out, error = zoracle(*words)
                assert (program, status) == ("zoracle", 0), (words, out, error)
                if file:
                    Path(file).write_text(out)
        for model in (value for value in scope.values() if isinstance(value, RemoteModel)):
            model.close()


def test_every_command_and_option_that_is_named_exists():
    root, seen = typer.main.get_command(app), 0
    for page, text in PAGES.items():
        inline = "\n".join(span.replace("\n", " ") for span in re.findall(r"`(zoracle [^`]*)`", BLOCK.sub("", text)))
        for words in lines("\n".join([inline, *(block for kind, block in BLOCK.findall(text) if not kind)])):
            command, words = root, words[words.index("zoracle") + 1 :] if "zoracle" in words else []
            while words and hasattr(command, "commands") and not words[0].startswith("-"):
                assert words[0] in command.commands, (page, words)
                command, seen = command.commands[words.pop(0)], seen + 1
            known = {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)} | {"--help"}
            assert {word for word in words if word.startswith("--")} <= known, (page, words)
    assert seen > 80


def test_every_link_leads_somewhere():
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", BLOCK.sub("", file.read_text("utf-8")), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"<!--.*?-->", "", text)):
            file = (ROOT / page).parent / path if path else ROOT / page
            broken += [(page, path, anchor)] * (not file.exists() or bool(anchor and anchor not in anchors(file)))
    folders = "protos", "core", "oracle", "client", "defense", "bench", "cli", "examples"
    sources = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".proto")]
    named = {page for file in sources for page in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert broken == [] and named <= PAGES.keys()


def test_the_generated_reference_is_current():
    assert runpy.run_path(str(ROOT / ".ci" / "reference.py"))["page"]() == PAGES["docs/reference.md"], "make reference"


def test_every_setting_and_shared_option_is_explained():
    tables = [table for name, table in vars(settings).items() if name.endswith("Settings")]
    names = {name for table in tables for name in table.model_fields} - {"models", "sigma"}
    explained = "".join(PAGES[f"docs/reference/{page}.md"] for page in ("settings", "data", "other-servers"))
    names |= {*options.DATA, *options.CONNECTION} - {"key_file"}
    assert {name for name in names if not re.search(rf"`(tls\.|limits\.)?{name}`", explained)} == set()
