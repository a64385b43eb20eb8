"""Compiled rules: made once for all sizes, in the background, with the answers of the eager ones."""

import threading
from unittest import mock

import pytest
import torch
from services import wait_until
from support import coordinate_moves, exact_differences, relative_error, seeded, served
from torch import nn

from zoracle.client import connect, export
from zoracle.oracle import serve
from zoracle.oracle.difference import compiler, compiling, kernels
from zoracle.oracle.difference.forms import Form


@pytest.fixture
def own_compiler(monkeypatch):
    """One that has compiled nothing, though the disk may have kernels."""
    fresh = compiler.Compiler()
    monkeypatch.setattr(kernels, "compiler", lambda: fresh)
    yield fresh
    fresh.close()


def network(width):
    layers = [nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU(), nn.Conv2d(width, 5, 1)]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten())


def error(model, net, rows, side, probes=4):
    x, y = seeded(lambda: torch.randn(rows, 3, side, side)), torch.arange(rows) % 5
    coordinates = {"0.bias": range(probes)}
    found = model.differences(x, y, coordinates=coordinates, per_row=True)["0.bias"]
    return relative_error(found, exact_differences(net, x, y, coordinate_moves(net, coordinates, 5e-3)))


def test_no_caller_waits_for_the_compiler_and_one_kernel_serves_every_size(own_compiler, tmp_path, monkeypatch):
    allowed, make = threading.Event(), own_compiler._kernel
    monkeypatch.setattr(own_compiler, "_kernel", lambda form: allowed.wait() and make(form))
    monkeypatch.setattr(kernels, "_WORTH_SECONDS", 0)
    monkeypatch.setattr(torch, "compile", None)  # the server never traces
    for width, rows, side in ((32, 4, 20), (64, 1, 31), (96, 7, 12)):
        net = seeded(lambda: network(width))  # noqa: B023
        file = export(net, torch.zeros(2, 3, side, side), tmp_path / f"m{width}.onnx")
        with serve(file, tunable="*", precision="float32") as server, connect(server.address) as model:
            engine = server.models[f"m{width}"].difference
            if not allowed.is_set():
                assert error(model, net, rows, side) < 1e-3 and error(model, net, rows, side) < 1e-3
                assert own_compiler.busy and not engine.kernels.compiled_runs
                allowed.set()
                wait_until(lambda: not own_compiler.busy, 300)
            assert error(model, net, rows, side) < 1e-3 and engine.kernels.compiled_runs
    assert len(own_compiler.kernels) == 1 and not own_compiler.busy

    # Another process finds it on disk, and makes it again if it is damaged.
    (form,) = own_compiler.kernels
    assert Form.from_json(form.to_json()) == form
    later = compiler.Compiler()
    with mock.patch.object(later, "_started_child", None):
        assert later._kernel(form)
    with mock.patch.object(compiling, "load", side_effect=[EOFError, "made again"]):
        assert make(form) == "made again"


def error_of_a_small_job(folder, **options):
    net = seeded(lambda: network(4))
    with served(export(net, torch.zeros(2, 3, 8, 8), folder / "m.onnx"), tunable="*", **options) as model:
        return error(model, net, 4, 8)


def test_a_small_job_starts_no_compiler(own_compiler, tmp_path):
    assert error_of_a_small_job(tmp_path) < 1e-3 and not own_compiler._asked


def test_a_cache_that_others_can_write_to_is_not_used(own_compiler, tmp_path, monkeypatch, caplog):
    (tmp_path / "zoracle").mkdir()
    (tmp_path / "zoracle").chmod(0o777)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert error_of_a_small_job(tmp_path, compile="always") < 1e-3
    assert caplog.text.count("others can write to") == 1 and not own_compiler.kernels
