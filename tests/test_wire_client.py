"""A client that has only the .proto file and the protocol page gets the true differences."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import wire_client
from support import exact_differences, relative_error

from zoracle.oracle import serve
from zoracle.oracle.ledger import PERMISSIONS, Keys

PROTO = Path(__file__).parents[1] / "protos" / "oracle.proto"
WITHOUT_US = (
    "import runpy, sys; sys.modules.update(zoracle=None, torch=None); runpy.run_path(sys.argv.pop(1), None, '__main__')"
)


@pytest.fixture(scope="module")
def ask(net_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wire")
    with serve(net_file, tunable="*", keys=True, ledger=folder / "ledger") as server:
        secret = Keys(server.oracle.database).create("stranger", ["cnn"], PERMISSIONS)

        def run(x, y, *options, key=secret):
            np.savez(folder / "batch.npz", x=x, y=y)
            arguments = [wire_client.__file__, server.address, PROTO, "batch.npz", "out.npz", *options]
            command, environment = (
                [sys.executable, "-c", WITHOUT_US, *map(str, arguments)],
                os.environ | {"ZORACLE_KEY": key},
            )
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
            return done, None if done.returncode else dict(np.load(folder / "out.npz"))

        yield run


# 4,200 rows pass 1 MiB, so they travel in fragments.
@pytest.mark.parametrize(("rows", "rank", "mu"), [(12, 0, 1e-4), (12, 2, 0.3), (4200, 0, 0.01)])
def test_its_differences_are_those_of_float64_passes(ask, net, rows, rank, mu):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.rand(rows, 1, 8, 8, generator=generator), torch.randint(10, (rows,), generator=generator)
    done, found = ask(x, y, "--directions", 4, "--rank", rank, "--mu", mu)
    assert done.stdout == f"4 directions, for {rows * 8:,} evaluations\n", done.stderr

    def move(seed, size):
        for name, weight in net.named_parameters():
            rms = 2 ** ((2 * weight.detach().double().square().mean().sqrt().log2()).round() / 2)
            yield name, size * rms * torch.from_numpy(wire_client.direction(seed, name, weight.shape, rank, 4))

    exact = exact_differences(net, x, y, [dict(move(seed, size)) for seed in range(4) for size in (mu, -mu)])
    assert relative_error(torch.from_numpy(found["differences"]), exact.mean(1).view(4, 2)) < 1e-3


def test_its_gradient_nears_autograds(ask, net, batch):
    _, found = ask(*batch, "--directions", 1000)
    exact = torch.autograd.grad(torch.nn.functional.cross_entropy(net(batch[0]), batch[1]), [*net.parameters()])
    estimate = np.concatenate([found[f"gradient/{name}"].ravel() for name, _ in net.named_parameters()])
    assert relative_error(torch.from_numpy(estimate), torch.nn.utils.parameters_to_vector(exact)) < 0.85


def test_it_reads_the_reason_of_a_refusal(ask, batch):
    assert ask(*batch, key="zk1_wrong")[0].stderr.startswith("BAD_KEY: ")
