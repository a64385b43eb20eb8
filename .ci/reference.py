"""Write docs/reference.md, below its marker, from the commands and the public names. A test fails if it is stale."""

import inspect
from pathlib import Path

import typer

from zoracle import client, defense, oracle
from zoracle.cli import options
from zoracle.cli.main import app, commands

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
MARKER = "<!-- `make reference` writes all that follows. -->\n"
GROUPS = {
    "[connection](reference/settings.md#a-connection)": options.CONNECTION,
    "[data](reference/data.md#options)": options.DATA,
    "[engine](reference/settings.md#a-model)": options.ENGINE,
}
METHODS = "loss", "predict", "outputs", "differences", "objective", "zero_offset", "weights", "using", "at", "probing"


def row(*cells):
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def summary(thing):
    return " ".join(inspect.getdoc(thing).partition("\n\n")[0].split())


def parts(name, function):
    """A command's usage, its own options as (flag, default, help), and the groups that it also takes."""
    parameters = dict(inspect.signature(function).parameters)
    groups = [link for link, group in GROUPS.items() if group.keys() <= parameters.keys()]
    usage, own = [f"zoracle {name}"], []
    for parameter in parameters.values():
        if any(parameter.name in GROUPS[link] for link in groups):
            continue
        info = getattr(parameter.annotation, "__metadata__", [typer.Option()])[0]
        required = parameter.default is parameter.empty
        if isinstance(info, typer.models.ArgumentInfo):
            usage.append(info.metavar or (parameter.name.upper() if required else f"[{parameter.name.upper()}]"))
            continue
        flag = info.default if isinstance(info.default, str) else f"--{parameter.name.replace('_', '-')}"
        usage += [f"{flag} {info.metavar or parameter.name.upper()}"] * required
        unset = required or parameter.default in (None, "") or parameter.default is False
        own += [(flag, "" if unset else f"`{parameter.default}`", info.help or "")] * (flag != "--json")
    return " ".join(usage), own, groups


def command_lines():
    taken_by = {}
    yield from ("## Commands", "", "| Command | | Also takes the options of |", "|---|---|---|")
    for name, function in commands(app):
        usage, own, groups = parts(name, function)
        yield row(f"`{usage}`", summary(function), ", ".join(groups))
        for option in () if name.startswith("bench ") else own:
            taken_by.setdefault(option, []).append(name)
    yield from ("", "## Options", "", "`--help` lists those of a benchmark.", "")
    yield from ("| Option | Of | Default | |", "|---|---|---|---|")
    for (flag, default, text), names in sorted(taken_by.items(), key=lambda item: item[0][0]):
        yield row(f"`{flag}`", ", ".join(names), default, text)


def signature(function):
    found = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in found.parameters.values() if one.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def function_lines(title, names):
    yield from ("", f"### {title}", "", "| Function | |", "|---|---|")
    for name, thing in names.items():
        if inspect.isfunction(thing):
            yield row(f"`{name}{signature(thing)}`", summary(thing))
    if classes := [f"`{name}`" for name, thing in names.items() if inspect.isclass(thing)]:
        yield from ("", f"Its classes are {', '.join(classes)}.")


def python_lines():
    yield from ("", "## Python", "", "`help()` on any of these says more.")
    for module in (oracle, client, defense):
        yield from function_lines(f"`{module.__name__}`", {name: getattr(module, name) for name in module.__all__})
    yield from function_lines("What `connect` gives", {name: getattr(client.RemoteModel, name) for name in METHODS})


def page():
    head = PAGE.read_text("utf-8").partition(MARKER)[0]
    return "\n".join([head + MARKER, *command_lines(), *python_lines(), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
