"""The formulas and test vectors of the protocol page are the product's."""

import hashlib
import re
import struct
from pathlib import Path

import torch

from zoracle.core.noise import Noise
from zoracle.core.offset import Offset
from zoracle.core.probes import WeightDirections
from zoracle.core.signs import derive_seed, signs
from zoracle.protos import errors

PROTOCOL = (Path(__file__).parents[1] / "docs" / "protocol.md").read_text("utf-8")
exec("".join(re.findall(r"```python\n(.*?)```", PROTOCOL, re.DOTALL)), scope := {})


def sha(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def test_the_formula_and_the_vectors_of_signs_are_the_products():
    vectors = re.findall(r"\| (\d+) \| `(.+)` \| `(\w+)` \| (\d+) \| `([+-]+)` \|", PROTOCOL)
    assert len(vectors) == 3
    for seed, name, key, start, shown in vectors:
        found = signs([int(seed)], name, 300, start=int(start))[0].tolist()
        assert found == [scope["sign"](int(seed), name, int(start) + i) for i in range(300)]
        assert found[:16] == [int(f"{sign}1") for sign in shown] and derive_seed(int(seed), name) == int(key, 16)
    product = [[scope["sign"](1, "w", i) * scope["sign"](2, "w/right", j) for j in range(3)] for i in range(2)]
    low_rank = WeightDirections([1], {"w": 1.0}, 1, 2).vectors(slice(0, 1), "w", (2, 3), torch.device("cpu"))
    assert low_rank[0].tolist() == product and f"`{product}`" in PROTOCOL


def test_the_formula_and_the_vector_of_noise_are_the_products():
    seeds = [0, 7, 2**64 - 1]
    for size, first in ((1, 0), (3, 2), (64, 2**32 - 5)):
        found = Noise.of("x", 0.5, seeds, 5, first).added(torch.ones(3, size))
        wanted = [[[scope["normal"](s, first + d, i, size) for i in range(size)] for s in seeds] for d in range(5)]
        torch.testing.assert_close(found, 1 + 0.5 * torch.tensor(wanted), atol=2e-5, rtol=0)
    assert f"`{[round(scope['normal'](7, 2, i, 3), 4) for i in range(3)]}`" in PROTOCOL


def test_digests_are_as_specified(model):
    start = sha(sha(b"w"), struct.pack("<2f", 1, -2))
    space = sha(struct.pack("<2Q", 0, 0), sha(b"w"), struct.pack("<d", 0.5))
    stepped = sha(start, space, struct.pack("<Qd", 7, 0.25))
    assert Offset({"w": torch.tensor([1.0, -2.0])}, WeightDirections([7], {"w": 0.5}), [0.25]).digests == [
        start,
        stepped,
    ]
    assert start.hex() in PROTOCOL and stepped.hex() in PROTOCOL
    names = sha(*(sha(name.encode()) for name in sorted(model.description.tunable)))
    assert model.description.revision == f"{model.description.version}/{names.hex()[:16]}"


def test_each_listed_reason_has_its_listed_code():
    kinds = {errors.reason(kind): kind for kind in vars(errors).values() if hasattr(kind, "code")}
    rows = re.findall(r"^\| ([A-Z_]+) \| (`.+?`) \|", PROTOCOL, re.MULTILINE)
    listed = {reason: code for code, reasons in rows for reason in re.findall(r"`(\w+)`", reasons)}
    assert len(listed) > 15 and listed == {reason: kinds[reason].code.name for reason in listed}
