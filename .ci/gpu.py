"""Run the GPU's tests and benchmarks within a time limit, most important first, into one report.

Each command writes straight to the report, so whatever it had found is there if it is stopped.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).parents[1]
_PROGRAMS = {
    "pytest": ["-m", "pytest", "--verbose", "--tb=short", "--show-capture=no"],
    "zoracle": ["-c", "from zoracle.cli.main import main; main()"],
}
_VERSIONS = """
import platform, onnxruntime, torch
print("Python", platform.python_version(), "| torch", torch.__version__, "| cuDNN", torch.backends.cudnn.version())
print("ONNX Runtime", onnxruntime.__version__, onnxruntime.get_available_providers())
print(torch.cuda.get_device_properties(0) if torch.cuda.is_available() else "There is no GPU: figures are the CPU's.")
"""


class Step(NamedTuple):
    """`share` is the part of the time that earlier steps must leave for it."""

    title: str
    command: str
    share: float


STEPS = (
    Step("Starting, failing and bad indices", "pytest -m gpu tests/test_gpu.py", 0.10),
    Step("The standard mix", "zoracle bench speed 'resnet20-batch/mix/*'", 0.25),
    Step("Rules and networks", "pytest -m gpu --numprocesses 4 {modules}", 0.20),
    Step("A busy engine, and a distant one", "zoracle bench service overlap --steps 4", 0.10),
    Step("The start", "zoracle bench service start", 0.05),
    Step("Every cell", "zoracle bench speed", 0.30),
)


def run(steps: Sequence[Step], seconds: float, report: TextIO) -> bool:
    """Whether all steps passed. Time that one leaves goes to the next."""
    end = time.monotonic() + seconds
    passed = True
    for number, step in enumerate(steps):
        began = time.monotonic()
        limit = end - began - seconds * sum(later.share for later in steps[number + 1 :])
        print(f"\n## {step.title}\n\n```\n$ {step.command}", file=report, flush=True)
        status = _status(step.command, limit, report)
        outcome = {None: "ran out of time", 0: "passed"}.get(status, f"failed with status {status}")
        summary = f"{step.title}: {outcome} after {time.monotonic() - began:.0f} s."
        print(f"\n```\n\n{summary}", file=report, flush=True)
        print(summary, flush=True)
        passed &= status == 0
    return passed


def _status(command: str, seconds: float, report: TextIO) -> int | None:
    program, *words = shlex.split(command)
    arguments = [sys.executable, "-u", *_PROGRAMS.get(program, []), *words]
    with subprocess.Popen(arguments, cwd=ROOT, stdout=report, stderr=report, start_new_session=True) as process:
        try:
            return process.wait(max(0.0, seconds))
        except subprocess.TimeoutExpired:
            return None
        finally:
            # Servers that it started would go on holding the GPU.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--seconds", type=float, default=530)
    parser.add_argument("--pretend-cuda", action="store_true", help="test on the pretend device, and time the CPU")
    given = parser.parse_args()

    began = time.monotonic()
    versions = subprocess.run([sys.executable, "-c", _VERSIONS], stdout=subprocess.PIPE, text=True, check=True).stdout
    if given.pretend_cuda:
        _PROGRAMS["pytest"].append("--pretend-cuda")
        versions += "The tests run on the pretend device.\n"
    elif "There is no GPU" in versions:
        sys.exit(f"{versions}To rehearse without one, add GPU_OPTIONS=--pretend-cuda.")

    # The other modules import tools that a GPU's machine need not have.
    modules = [str(file.relative_to(ROOT)) for file in sorted(ROOT.glob("tests/**/test_*.py")) if _uses_gpu(file)]
    steps = [step._replace(command=step.command.format(modules=shlex.join(modules))) for step in STEPS]
    given.report.parent.mkdir(parents=True, exist_ok=True)
    with given.report.open("w", encoding="utf-8") as report:
        print(f"# zoracle on a GPU\n\n```\n{versions}```", file=report, flush=True)
        passed = run(steps, given.seconds - (time.monotonic() - began), report)
    print(f"The report is {given.report}.")
    sys.exit(0 if passed else 1)


def _uses_gpu(module: Path) -> bool:
    return module.name != "test_gpu.py" and "pytest.mark.gpu" in module.read_text("utf-8")


if __name__ == "__main__":
    main()
