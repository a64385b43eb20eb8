"""How a command ends: whatever a user can cause is one line on stderr, and an exit status."""

import sys
from collections.abc import Callable

import typer

from . import output

INTERRUPTED, _CLOSED_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def status_of(command: Callable[[], object]) -> int:
    """Run it. Any error that is not caught here is a bug, and keeps its traceback."""
    try:
        command()
    except typer.Exit as ended:
        return int(ended.exit_code)
    except KeyboardInterrupt:
        output.say("interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        output.discard(sys.stdout)
        return _CLOSED_PIPE
    except typer.TyperException as error:
        _say_usage(error)
        return error.exit_code
    except Exception as error:
        if not (found := problems(error)):
            raise
        for problem in found:
            _say_error(problem)
        return 1
    return 0


def problems(error: Exception) -> tuple[str, ...]:
    """None for a bug."""
    from ..protos.errors import BadModel, ZoracleError

    if isinstance(error, ZoracleError):
        return error.problems if isinstance(error, BadModel) else (str(error),)
    if isinstance(error, OSError):
        return (f"cannot use {error.filename}: {error.strerror}" if error.filename else error.strerror or str(error),)
    if isinstance(error, UnicodeEncodeError):
        return (f"{error.object[:200]!a} is not valid {error.encoding} text; retype it, or rename the file",)
    # On a CPU, torch has no class for this.
    if isinstance(error, MemoryError) or any(words in str(error) for words in ("allocate memory", "out of memory")):
        return ("out of memory; ask for fewer rows, or a smaller size",)
    return ()


def _say_usage(error: typer.TyperException) -> None:
    context, message = getattr(error, "ctx", None), error.format_message()
    if context is None:
        _say_error(message)
    elif message == context.get_help():  # a group, with no command
        output.say(message)
    else:
        message = message.removeprefix("Invalid value: ").rstrip(".")
        _say_error(f"{message}{' See' if message.endswith('?') else '; see'} `{context.command_path} --help`")


def _say_error(problem: str) -> None:
    output.say(f"error: {' '.join(problem.split())}")
