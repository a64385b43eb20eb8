"""`export`, beside the module that it was given."""

from pathlib import Path

import onnx
import pytest
import torch
from support import seeded, served, stock_outputs
from torch import nn

from zoracle.client import export
from zoracle.protos.errors import BadModel


class Net(nn.Module):
    """Two inputs, tied weights, dropout, and fresh norm layers whose values are all equal."""

    def __init__(self):
        super().__init__()
        self.table, self.first, self.second = nn.Embedding(7, 4), nn.LayerNorm(4), nn.LayerNorm(4)
        self.mix, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids, extra):
        pooled = self.second(self.mix(self.first(self.table(ids))).tanh()).mean(1)
        return self.head(self.drop(self.norm(pooled + extra)))


IDS, EXTRA = torch.arange(15).view(5, 3) % 7, torch.linspace(-1, 1, 20).view(5, 4)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    module = seeded(Net)
    return module, export(module, (IDS[:1], EXTRA[:1]), tmp_path_factory.mktemp("export") / "net.onnx")


def test_the_file_takes_any_batch_and_the_module_is_left_as_it_was(exported):
    module, path = exported
    assert module.training and list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)
    for rows in (1, 5):
        (found,) = stock_outputs(path, {"ids": IDS[:rows], "extra": EXTRA[:rows]})
        torch.testing.assert_close(torch.from_numpy(found), seeded(Net).eval()(IDS[:rows], EXTRA[:rows]))


def test_every_parameter_keeps_its_name_and_a_tied_one_stays_one(exported):
    reference, y = seeded(Net).eval().double(), torch.arange(5)
    with served(exported[1], tunable="*", precision="float32") as model:
        assert set(model.description.tunable) == dict(reference.named_parameters()).keys()
        found = model.differences({"ids": IDS, "extra": EXTRA}, y, coordinates={"table.weight": [5]}, mu=0.1)
    with torch.no_grad():
        before = nn.functional.cross_entropy(reference(IDS, EXTRA.double()), y)
        reference.table.weight.view(-1)[5] += 0.1
        after = nn.functional.cross_entropy(reference(IDS, EXTRA.double()), y)
    assert float(found["table.weight"]) == pytest.approx(float(after - before), rel=1e-3)


def test_the_file_holds_no_paths_or_source(exported):
    content = exported[1].read_bytes()
    for private in (str(Path(__file__).parent), "site-packages", ".py", "stack_trace", "self.head"):
        assert private.encode() not in content


def test_batch_norm_without_running_statistics_uses_the_batch(tmp_path):
    module = nn.Sequential(nn.BatchNorm1d(4, affine=False, track_running_stats=False), nn.Linear(4, 3)).eval()
    with served(export(module, EXTRA, tmp_path / "m.onnx"), share_outputs=True) as model:
        assert not model.description.independent_rows
        torch.testing.assert_close(model.outputs(EXTRA), module(EXTRA))


def test_a_module_that_torch_cannot_export_is_refused_with_its_cause(tmp_path, capfd):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(BadModel, match="data-dependent"):
        export(Branching(), EXTRA, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")
