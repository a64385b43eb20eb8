"""oracle.toml: its mistakes, aliases, mounted plugins and reloading."""

import copy
import shutil
import threading

import pytest
import torch
import torch.nn.functional as F
from services import wait_until, write_config
from support import relative_error, seeded, served, small_cnn, stock_outputs
from torch import nn
from wire import ask, raw, request

from zoracle.client import Plugin, connect, export
from zoracle.core.front_end import FrontEnd
from zoracle.core.offset import Offset
from zoracle.core.probes import InputCoordinates, WeightDirections
from zoracle.core.signs import signs
from zoracle.oracle import apply, check, serve
from zoracle.oracle.ledger import PERMISSIONS, Keys
from zoracle.oracle.server import service
from zoracle.protos import errors


@pytest.mark.parametrize(
    ("text", "problems"),
    [
        ("bugdet = 5\nkeys = 'perhaps'\n[models.m]\nfile = FILE", ["keys: Input should be", "bugdet: no such setting"]),
        ("[models.m]\nfile = FILE\nbudget = 5", ["models.m.budget: this is a setting of the whole oracle"]),
        ("[models.m]\nfile = FILE\nlimits.row = 5", ["models.m.limits.row: no such setting; there are request_bytes"]),
        ("tls.cert = 'a'\n[models.m]\nfile = FILE", ["tls.certificate", "tls.private_key", "tls.cert: no such"]),
        ("[models.m]\nfile = FILE\naliases = {0.bias = 'b'}", ["put a name with dots in quotes"]),
        ("[models.m]\nfile = FILE\naliases = {'0.bias' = 'b'}", ["'0.bias' is not a tunable tensor"]),
        ("[models.m]\nfile = FILE\ntunable = '*'\naliases = {'0.bias' = '3.bias'}", ["two tensors would be named"]),
        ("[models.m]\nfile = FILE\ntunable = '*'\nqueries = 'labels'", ["tuning is done by losses"]),
        ("[models.m]\nfile = FILE\nkey_plugins.ann = 'gone'", ["key_plugins needs keys", "cannot mount"]),
        ("listen = '80'\n[models.m]\nfile = FILE\n[models.n]\nfile = 'gone'", ["write HOST:PORT", "n: cannot read"]),
        ("ledger = 'mysql://u:hunter2@h/d'\n[models.m]\nfile = FILE", ["give the path of a SQLite file"]),
        ("ledger = 'no/folder'\n[models.m]\nfile = FILE", ["cannot make the ledger"]),
        ("queue_bytes = '1MB'\n[models.m]\nfile = FILE", ["more than queue_bytes"]),
        ("models = 3", ["models: Input should be"]),
        ("[models.m", ["not valid TOML"]),
    ],
)
def test_check_lists_every_problem_and_serve_refuses(net_file, tmp_path, text, problems):
    (config := tmp_path / "oracle.toml").write_text(text.replace("FILE", f"'{net_file}'"))
    found = check(config).problems
    assert len(found) == len(problems) and all(part in whole for part, whole in zip(problems, found, strict=True))
    with pytest.raises(errors.BadModel) as raised:
        serve(config)
    assert problems[0] in str(raised.value) and "hunter2" not in str(raised.value)
    assert [*tmp_path.iterdir()] == [config]


def test_check_says_what_each_permission_exposes(net_file):
    def exposed(**options):
        return [line.partition(":")[0] for line in check(net_file, **options).models[0].exposes]

    assert exposed(queries="labels") == ["labels"]
    assert exposed(tunable="*", share_weights=True, share_outputs=True) == [p for p in PERMISSIONS if p != "private"]


def test_a_model_file_leaves_nothing_behind_and_a_config_keeps_its_ledger_beside_it(
    net_file, tmp_path, batch, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "site").mkdir()
    with served(shutil.copy(net_file, folder), tunable="*", budget=10**7) as model:
        model.loss(*batch)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["cnn.onnx", "site"]
    config = write_config(folder / "oracle.toml", {"budget": 100, "models": {"m": {"file": "cnn.onnx"}}})
    for left in (88, 76):
        with served(config) as model:
            model.loss(*batch)
            assert model.remaining == left
    assert (folder / "oracle.ledger").exists()


def test_a_model_can_offer_labels_alone(net_file, net, batch):
    with served(net_file, queries="labels") as model:
        assert torch.equal(model.predict(batch[0]), net(batch[0]).argmax(1))
        with pytest.raises(errors.NotPermitted, match="does not offer you losses"):
            model.loss(*batch)


@torch.no_grad()
def moved_losses(net, batch, offset, front=lambda x: x):
    moved = copy.deepcopy(net).double()
    for name, delta in offset.items():
        moved.get_parameter(name).add_(delta)
    return F.cross_entropy(moved(front(batch[0].double())), batch[1], reduction="none")


def assert_same(found, exact):
    assert relative_error(found, exact) < 2e-3


@pytest.mark.parametrize("path", ["difference", "general"])
def test_aliases_replace_names_everywhere(net_file, net, batch, tmp_path, path):
    """Two of them are swapped, so that a name which misses its translation reaches the wrong tensor."""
    aliases = {"0.bias": "3.bias", "3.bias": "0.bias", "6.bias": "last"}
    options = {"tunable": "*.bias", "aliases": aliases, "share_weights": True, "path": path, "precision": "float32"}
    base, sizes = moved_losses(net, batch, {}), {"0.bias": 4, "3.bias": 6, "6.bias": 10}
    direction = {name: 0.2 * signs([7], aliases[name], size)[0] for name, size in sizes.items()}
    expected = moved_losses(net, batch, direction)
    with served(net_file, **options) as model:
        assert "6.bias" not in repr(model.description)
        assert torch.equal(model.weights()["3.bias"], net.get_parameter("0.bias"))
        assert_same(model.differences(*batch, seeds=[7], mu=0.2, per_row=True)[0], expected - base)
        steps = Offset(steps=WeightDirections([7], dict.fromkeys(aliases.values(), 1.0)), sizes=[0.2])
        assert_same(model.at(steps).loss(*batch) - base, expected - base)
        found = model.differences(*batch, coordinates={"0.bias": [5]}, mu=0.2, per_row=True)["0.bias"][0]
        assert_same(found, moved_losses(net, batch, {"3.bias": 0.2 * torch.eye(6)[5]}) - base)
        with pytest.raises(errors.UnknownTensor):
            model.differences(*batch, coordinates={"6.bias": [0]})
        plugin = Plugin(model.description.version, steps.expanded(model.description))
    apply(net_file, plugin, tmp_path / "baked.onnx", **options)
    baked = torch.from_numpy(stock_outputs(tmp_path / "baked.onnx", batch[0])[0])
    assert_same(F.cross_entropy(baked, batch[1], reduction="none") - base, expected - base)
    with pytest.raises(errors.VersionMismatch):
        apply(net_file, plugin, tmp_path / "wrong.onnx")


def test_plugins_are_mounted_for_all_keys_or_for_one(net_file, net, model, batch, tmp_path):
    name, blur = (
        model.description.inputs[0].name,
        seeded(lambda: nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.Tanh())),
    )
    common, own, later = {"6.bias": torch.arange(10.0) / 5}, {"0.bias": torch.ones(4) / 4}, {"0.bias": -torch.eye(4)[1]}
    Plugin(model.description.version, common).save(tmp_path / "common")
    with served(net_file, plugins=tmp_path / "common") as mounted:
        assert not mounted.description.tunable
        with pytest.raises(errors.VersionMismatch):
            mounted.using(tmp_path / "common")  # it would count twice
        Plugin(mounted.description.version, own, (FrontEnd.from_module(name, blur, batch[0]),)).save(tmp_path / "own")

    table = {"file": net_file, "tunable": ["0.*", "6.bias"], "plugins": "common", "key_plugins": {"ann": "own"}}
    table |= {"precision": "float32", "share_weights": True}
    config, front = write_config(tmp_path / "oracle.toml", {"keys": True, "models": {"m": table}}), blur.double()
    with serve(config) as server:
        keys = Keys(server.oracle.database)
        ann, bob = (connect(server.address, key=keys.create(who, ["m"], PERMISSIONS)) for who in ("ann", "bob"))
        with ann, bob:
            base = moved_losses(net, batch, common | own, front)
            assert_same(bob.loss(*batch), moved_losses(net, batch, common))
            assert_same(ann.loss(*batch), base)
            torch.testing.assert_close(ann.weights()["0.bias"], bob.weights()["0.bias"] + own["0.bias"])
            pixel = 0.5 * torch.eye(64)[27].view(1, 8, 8)
            found = ann.differences(*batch, probes=InputCoordinates(name, torch.tensor([27])), mu=0.5, per_row=True)
            assert_same(found[0], moved_losses(net, (batch[0] + pixel, batch[1]), common | own, front) - base)
            whole = moved_losses(net, batch, common | {"0.bias": own["0.bias"] + later["0.bias"]}, front)
            probed = ann.differences(*batch, coordinates={"0.bias": [1]}, mu=1, central=True, per_row=True)["0.bias"][0]
            assert_same(ann.at({"0.bias": -later["0.bias"]}).loss(*batch) - probed - base, whole - base)
            plugin = Plugin(ann.description.version, later)
    apply(config, plugin, tmp_path / "baked.onnx")
    baked = torch.from_numpy(stock_outputs(tmp_path / "baked.onnx", batch[0])[0])
    assert_same(F.cross_entropy(baked, batch[1], reduction="none") - base, whole - base)


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_a_plugin_is_refused_by_a_model_that_it_was_not_made_for(net_file, model, batch, tmp_path):
    version, name = model.description.version, model.description.inputs[0].name
    for plugin, cause in [
        (Plugin("another", {"0.bias": torch.ones(4)}), "made for model version another"),
        (Plugin(version, {"0.bias": torch.ones(1)}), "fits no tunable weight"),
        (Plugin(version, {"3.bias": torch.ones(6)}), "fits no tunable weight"),
        (Plugin(version, {"0.bias": torch.ones(4) / 0}), "NaN or an infinity"),
        (Plugin(version, {}, (FrontEnd.from_module(name, nn.MaxPool2d(2), batch[0]),)), "fits no input"),
        (Plugin(version, {}, (FrontEnd.from_module(name, Centring(), batch[0]),)), "mixes the rows"),
    ]:
        plugin.save(tmp_path / "plugin")
        with pytest.raises(errors.BadModel, match=f"cannot mount .*{cause}"):
            serve(net_file, tunable="0.*", plugins=tmp_path / "plugin")


def test_reload_swaps_a_model_without_dropping_calls_or_resetting_budgets(net_file, net, batch, tmp_path, monkeypatch):
    file, newer, answers = shutil.copy(net_file, tmp_path / "m.onnx"), small_cnn(seed=1), []
    settings = {"budget": 1000, "models": {"m": {"file": file}, "same": {"file": net_file}}}
    entered, release, real = threading.Event(), threading.Event(), service.plan

    def held(*arguments):
        entered.set()
        release.wait(60)
        return real(*arguments)

    with serve(write_config(tmp_path / "oracle.toml", settings)) as server, connect(server.address, model="m") as old:
        monkeypatch.setattr(service, "plan", held)
        (running := threading.Thread(target=lambda: answers.append(old.loss(*batch)))).start()
        wait_until(entered.is_set)
        export(newer, batch[0], file)
        engine = server.models["same"].general
        server.reload()
        release.set()
        running.join()
        assert_same(answers[0], moved_losses(net, batch, {}))
        assert server.models["same"].general is engine
        with pytest.raises(errors.VersionMismatch):
            old.loss(*batch)
        with connect(server.address, model="m") as new:
            for change, cause in [({"listen": "127.0.0.1:1"}, "listen needs a restart"), ({"oops": 1}, "oops")]:
                write_config(tmp_path / "oracle.toml", settings | change | {"budget": 5})
                with pytest.raises(errors.BadModel, match=cause):
                    server.reload()
            assert_same(new.loss(*batch), moved_losses(newer, batch, {}))
            assert new.remaining == 976


def test_seeded_steps_do_not_change_their_meaning_when_more_becomes_tunable(net_file, batch, tmp_path):
    def config(tunable):
        return write_config(tmp_path / "oracle.toml", {"models": {"m": {"file": net_file, "tunable": tunable}}})

    with serve(config("0.*")) as server, connect(server.address) as model, raw(server.address) as stub:
        stepped, dense = (
            model.at(Offset(steps=WeightDirections([1], {}), sizes=[1])),
            model.at({"0.bias": torch.ones(4)}),
        )
        stepped.loss(*batch)
        before = dense.loss(*batch)
        config("*")
        server.reload()
        torch.testing.assert_close(dense.loss(*batch), before)
        with pytest.raises(errors.VersionMismatch, match="other tunable tensors"):
            stepped.loss(*batch)
        assert ask(stub, request(stub, *batch, want_losses=True, version="older"))[:2] == ([], "VERSION_MISMATCH")
