"""Commands and functions have the same names and defaults for the same things."""

import dataclasses
import inspect

import pytest

from zoracle import client, defense, oracle
from zoracle.bench.comparison import compared
from zoracle.cli import options
from zoracle.cli.main import app, commands
from zoracle.client.backends.open_inference import Declared
from zoracle.oracle import ledger
from zoracle.oracle.settings import ModelSettings, OracleSettings

COMMANDS = dict(commands(app))
# How a command reaches its model and its files. A function takes the objects, and gives its result back.
COMMAND_ONLY = {"address", "plugin", "out", "force", "as_json", *options.CONNECTION, *options.DATA}
FUNCTION_ONLY = {"options", "checkpoint", "resume", "progress"}
SETTINGS = {field.name for method in (client.Propagate, client.Rona) for field in dataclasses.fields(method)}

# By command: its function, what else only the command has, and what else only the function has.
PAIRS = {
    "eval": (client.evaluate, (), ()),
    "plan": (client.plan, (), ()),
    "tune": (client.tune, (), ()),
    "defend": (defense.defend, (), ()),
    "certify": (defense.certify, ["baseline"], ()),
    "predict": (defense.predict, (), ()),
    "distill": (client.distill, ["data", *SETTINGS], ["public_data"]),
    "teachers": (client.train_teachers, ["ledger"], ()),
    "bring-teachers": (oracle.bring_teachers, ["ledger", *ModelSettings.model_fields], ()),
    "compare": (compared, (), ()),
    "apply": (oracle.apply, ["data"], ["batches"]),
    "data-sets create": (oracle.create_data_set, (), ()),
    "data-sets share": (oracle.share_data_set, (), ()),
    "usage": (ledger.usage, ["config", "ledger", "as_csv"], ["database"]),
}


def defaults(function):
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


@pytest.mark.parametrize("name", PAIRS)
def test_a_command_and_its_function_agree(name):
    function, command_only, function_only = PAIRS[name]
    ours, theirs = defaults(COMMANDS[name]), defaults(function)
    assert ours.keys() - theirs.keys() <= COMMAND_ONLY | {*command_only}
    assert theirs.keys() - ours.keys() <= FUNCTION_ONLY | {*function_only}
    # A function's `model` is the connection, where it has no default.
    shared = [key for key in ours if theirs.get(key, inspect.Parameter.empty) is not inspect.Parameter.empty]
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}


def test_groups_of_options_are_the_librarys_own_settings():
    """Such an option has no default of its own: it is passed on only if it is given."""
    assert options.DATA.keys() == {field.name for field in dataclasses.fields(client.DataOptions)}
    connecting = defaults(client.connect).keys() - {"address", "budget", "declared", "key"}
    assert options.CONNECTION.keys() == connecting | Declared.__optional_keys__ | {"key_file"}
    assert options.SERVING.keys() <= OracleSettings.model_fields.keys() | ModelSettings.model_fields.keys()


def test_every_command_has_a_help_page(zoracle):
    assert len(COMMANDS) > 30
    for name in COMMANDS:
        status, out, _ = zoracle(*name.split(), "--help")
        assert status == 0 and out.startswith(f"Usage: zoracle {name} ")
    status, _, listed = zoracle()
    assert status == 2 and "Commands:" in listed and "...\n" not in listed.partition("Commands:")[2]
    assert zoracle("--version")[1].startswith("zoracle 0.")
