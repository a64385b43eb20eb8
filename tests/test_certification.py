"""Certificates against classifiers whose true radius is known, and against an independent CERTIFY."""

import csv
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import served, stock_outputs, write_graph

from zoracle.client import BudgetExhausted, InvalidArgument, NotPermitted, Plugin, VersionMismatch, connect, evaluate
from zoracle.core.front_end import FrontEnd
from zoracle.core.noise import Noise, predicted
from zoracle.core.query import Query
from zoracle.defense import Certificates, certify, predict
from zoracle.defense.bounds import schedule
from zoracle.oracle import check, serve
from zoracle.protos.errors import BadFile, WrongDtype, WrongIndex, WrongShape

NORMAL, SIGMA = torch.tensor([2.0, -1.0, 2.0]) / 3, 0.5
LINEAR = "linear (float[N, 3] x) => (float[N, 2] logits) { logits = MatMul(x, w) }"


@pytest.fixture(scope="module")
def linear_file(tmp_path_factory):
    """Class 1 lies on the side of NORMAL, so a row's true radius is its distance from the plane."""
    weights = {"w": torch.stack([-NORMAL, NORMAL], 1).numpy()}
    return write_graph(tmp_path_factory.mktemp("linear") / "linear.onnx", LINEAR, weights)


@pytest.fixture(scope="module")
def linear_server(linear_file):
    with serve(linear_file, tunable="*") as server:
        yield server


@pytest.fixture
def linear(linear_server):
    with connect(linear_server.address) as model:
        yield model


def at(*distances):
    return torch.tensor(distances)[:, None] * NORMAL


def votes(model, x, noise):
    return model.ask(Query({model.description.inputs[0].name: x}, noise=noise)).votes


def scaling(path, version, factor=1.0, text="y = Mul(x, factor)"):
    graph = write_graph(path, f"front (float[N, 3] x) => (float[N, 3] y) {{ {text} }}", {"factor": np.float32(factor)})
    return Plugin(version, front_ends=(FrontEnd("x", graph.read_bytes()),))


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize(("distance", "alpha"), [(0.0, 0.1), (0.3, 0.1), (0.499, 0.1), (0.499, 0.01)])
def test_certificates_exceed_the_true_radius_no_more_often_than_alpha(
    linear, distance, alpha, sequential, record_property
):
    """The asked radius lies just past the true one, where stopping early has the most to gain by luck."""
    trials, radius = 4000, distance + 0.001
    settings = {"n": 500, "n0": 20, "alpha": alpha, "radius": radius, "sequential": sequential}
    found = certify(linear, at(distance).expand(trials, 3), sigma=SIGMA, seed=1, **settings)
    # On the plane either side may be chosen, and each is wrong at any radius.
    wrong = int(((found.labels != -1) & ((found.radii > distance) | (found.labels == 0))).sum())
    record_property("exceeded", wrong / trials)
    assert wrong <= stats.binom.ppf(0.999, trials, alpha)
    if not sequential:
        assert wrong >= stats.binom.ppf(0.001, trials, alpha / 2), "the bound is needlessly loose"


def test_stopping_early_at_the_fixed_level_would_be_caught(linear):
    """The same trials, judged as a careless sequential run would."""
    agree = (votes(linear, at(0.499).expand(4000, 3), Noise("x", SIGMA, torch.arange(4000), 500)) == 1).cumsum(0)
    looks = np.array([31, 62, 125, 250, 500])[:, None]
    bounds = stats.beta.ppf(0.1, agree[looks[:, 0] - 1], looks - agree[looks[:, 0] - 1].numpy() + 1)
    assert (SIGMA * stats.norm.ppf(bounds) > 0.499).any(0).sum() > stats.binom.ppf(0.999, 4000, 0.1)


def test_fixed_radii_equal_an_independent_implementations(linear):
    x = at(*np.linspace(-2.2, 2.2, 41).tolist())
    found = certify(linear, x, sigma=SIGMA, n=1000, alpha=0.001, seed=2)
    assert linear.spent == found.evaluations == 41 * 1100 and (found.draws == 1000).all()
    for row, count in enumerate(found.votes.tolist()):
        bound = stats.binomtest(count, 1000, alternative="greater").proportion_ci(0.999).low
        label, radius = (int(x[row] @ NORMAL > 0), SIGMA * stats.norm.ppf(bound)) if bound > 0.5 else (-1, 0)
        assert found.labels[row] == label and found.radii[row] == pytest.approx(radius, abs=1e-8)
    assert 0 < found.abstained < 0.1
    chances = stats.norm.cdf((x @ NORMAL).abs() / SIGMA)
    assert (found.votes / 1000 - torch.tensor(chances)).abs().max() < 0.05


def test_a_sequential_run_spends_a_fraction_and_certifies_as_much(linear):
    x = at(*np.linspace(0, 1.5, 100).tolist())
    fixed, early = (certify(linear, x, sigma=0.25, radius=0.5, sequential=each, seed=3) for each in (False, True))
    assert early.evaluations < fixed.evaluations / 5 and early.certified(0.5) >= fixed.certified(0.5) - 0.011 > 0.6
    assert linear.spent == fixed.evaluations + early.evaluations


@given(
    st.floats(0.05, 2),
    st.integers(20, 10**7),
    st.floats(1e-9, 0.4),
    st.lists(st.floats(0, 6), min_size=1, max_size=3),
    st.booleans(),
)
def test_looks_share_out_alpha_or_the_n_that_would_do_is_named(sigma, n, alpha, multiples, sequential):
    radii = [sigma * k for k in multiples]
    try:
        looks = schedule(sigma, n, alpha, radii, sequential).looks
    except InvalidArgument as error:
        if "no n would" in str(error):
            return
        n = int(str(error).split("; n = ")[1].split()[0].replace(",", ""))
        with pytest.raises(InvalidArgument):
            schedule(sigma, n - 1, alpha, radii, sequential)
        looks = schedule(sigma, n, alpha, radii, sequential).looks
    draws = [look.draws for look in looks]
    assert sum(look.alpha for look in looks) <= alpha * (1 + 1e-12) and draws == sorted({*draws}) and draws[-1] == n
    assert sigma * stats.norm.isf(-math.expm1(math.log(looks[-1].alpha) / n)) >= max(radii) * (1 - 1e-9)


@given(st.lists(st.integers(0, 60), min_size=3, max_size=5).filter(any), st.floats(1e-4, 0.4))
def test_predict_is_cohens_test(counts, alpha):
    first, second = sorted(counts)[:-3:-1]
    sure = stats.binomtest(first, first + second).pvalue <= alpha and counts.index(first) < len(counts) - 1
    assert predicted(torch.tensor([counts]), alpha) == (counts.index(first) if sure else -1)


def test_predict_abstains_on_the_boundary(linear):
    assert predict(linear, at(-1, 0, 1), sigma=SIGMA, seed=0).tolist() == [0, -1, 1] and linear.spent == 300


def test_noise_is_normal_and_unrelated_across_rows_draws_and_values():
    noise = Noise("x", 2.0, torch.arange(8), 4000).added(torch.zeros(8, 5)) / 2
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    series = torch.cat([noise.flatten(1)[1:], noise.flatten(1)[:-1]], 1).T
    for values in (series, series.square()):
        assert (values.corrcoef() - torch.eye(80)).abs().max() < 0.08


def test_votes_are_stock_labels_of_the_noisy_rows_however_they_are_split(net_file, model, batch):
    name, x = model.description.inputs[0].name, batch[0][:5]
    noise = Noise(name, 2.0, torch.arange(5), 301, 7)
    wanted = torch.from_numpy(stock_outputs(net_file, noise.added(x).flatten(0, 1))[0]).argmax(1).view(301, 5)
    assert len(wanted.unique()) > 2 and torch.equal(votes(model, x, noise).long(), wanted)
    assert torch.equal(votes(model.behind(name, lambda x: x), x, noise).long(), wanted)
    with serve(net_file, memory=1 << 20, limits={"probes": 200, "rows": 3}) as small:
        for parallel in (1, 8):
            with connect(small.address, parallel=parallel) as split:
                assert torch.equal(votes(split, x, noise).long(), wanted) and split.spent == 5 * 301


def test_an_image_travels_once_unless_the_denoiser_is_local_and_the_quote_says_which(linear_file, linear, tmp_path):
    plugin = scaling(tmp_path / "front.onnx", linear.description.version, -1.0)
    plugin.save(tmp_path / "plugin")
    with served(linear_file, plugins=tmp_path / "plugin") as mounted:
        results = []
        for model, traffic, said in (
            (mounted, 24, "24 bytes of traffic: the oracle draws"),
            (linear.using(plugin), 24 * 2100, "50.4 kB of traffic: each noisy row"),
        ):
            told = []
            tell = lambda counting: told.append((counting, model.spent))  # noqa: B023, E731
            results.append(certify(model, at(0.4, -0.7), sigma=SIGMA, n=2000, seed=4, progress=tell))
            (first, spent), sent = told[0], model.backend.meter.bytes_sent
            assert (spent, first.quote, told[-1][0].done, told[-1][0].total) == (0, 4200, 4200, 4200)
            assert said in first.note and traffic < sent < traffic + 1000
    assert results[0].labels.tolist() == [0, 1] and torch.equal(results[0].radii, results[1].radii)
    assert "+" in results[0].terms.version and results[0].terms.plugin is None and len(results[1].terms.plugin) == 64


def test_noise_comes_before_the_owners_preprocessing(linear_file):
    with served(linear_file, scale=100.0, mean=[20.0], std=[7.0]) as model:
        found = certify(model, at(0.5) + 0.2, sigma=SIGMA, seed=5)
    assert 0.45 < found.radii[0] < 0.5


def test_noise_is_fresh_unless_seeded(linear):
    runs = [certify(linear, at(0.3).expand(20, 3), sigma=SIGMA, n=200, seed=seed).votes for seed in (None, None, 0, 0)]
    assert not torch.equal(*runs[:2]) and torch.equal(*runs[2:]) and len(runs[0].unique()) > 5


def test_a_nan_counts_against_the_class(linear, tmp_path):
    """The logarithm is NaN half a σ from the row, and class 0 leads wherever it is not."""
    text = """nan (float[N, 3] x) => (float[N, 2] logits) {
        a = MatMul(x, w)  b = Log(a)  c = Mul(b, zero)  logits = Add(c, lead) }"""
    weights = {"w": NORMAL[:, None].numpy(), "zero": np.float32(0), "lead": np.float32([1, 0])}
    with served(write_graph(tmp_path / "nan.onnx", text, weights), output_kind="logits") as model:
        found = certify(model, at(0.25, -2), sigma=SIGMA, seed=6)
        assert found.labels.tolist() == [0, -1] and 0.2 < found.radii[0] < 0.25
        assert model.predict(at(1, -1)).tolist() == [0, -1] == predict(model, at(2, -2), sigma=SIGMA).tolist()
    broken = linear.behind("x", lambda x: x + 0 * (x @ NORMAL - 3)[:, None].log())
    assert 0.2 < certify(broken, at(3.25), sigma=SIGMA, seed=6).radii[0] < 0.25


def test_what_cannot_be_certified_is_refused_before_anything_is_spent(linear, linear_server, tmp_path):
    x = at(1.0)
    for settings, cause in [
        ({"n": 100, "radius": 1.5}, "n = 5,114 would"),
        ({"n": 9}, "n = 10 would"),
        ({"radius": 30}, "no n would"),
        ({"radius": -1}, "radius"),
        ({"sigma": 0}, "sigma"),
        ({"sigma": math.nan}, "sigma"),
        ({"alpha": 0.999}, "alpha"),
        ({"n": 10.5}, "whole number"),
        ({"n0": 0}, "n0"),
        ({"input": "y"}, "no input 'y'"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            certify(linear, x, **{"sigma": SIGMA} | settings)
    with pytest.raises(InvalidArgument, match="n = 11"):
        predict(linear, x, sigma=SIGMA, n=10)
    with pytest.raises(InvalidArgument, match="mixes the rows"):
        certify(linear.behind("x", lambda x: x - x.mean(0)), x, sigma=SIGMA)
    with connect(linear_server.address, budget=10_099) as poor, pytest.raises(BudgetExhausted, match="10,100"):
        certify(poor, x, sigma=SIGMA)
    assert linear.spent == poor.spent == 0

    mixing = "m (float[N, 3] x) => (float[N, 2] y) { m = ReduceMean(x, axes)  c = Sub(x, m)  y = MatMul(c, w) }"
    whole = "i (int64[N, 3] x) => (float[N, 2] y) { c = Cast<to=1>(x)  y = MatMul(c, w) }"
    for text, error, cause in ((mixing, InvalidArgument, "depend on one another"), (whole, WrongDtype, "floats")):
        weights = {"w": np.float32([[1, 0], [0, 1], [1, 2]]), "axes": np.int64([0])}
        with served(write_graph(tmp_path / "m.onnx", text, weights)) as model:
            with pytest.raises(error, match=cause):
                certify(model, x, sigma=SIGMA)
            # A client that does not check is refused by the oracle.
            with pytest.raises(error, match=cause):
                rows = x.long() if error is WrongDtype else x
                model.backend.ask(Query({"x": rows}, noise=Noise("x", SIGMA, torch.tensor([0]))), "")
            assert model.spent == 0


def test_the_oracle_refuses_malformed_noise(linear):
    good = Query({"x": at(1.0)}, noise=Noise("x", SIGMA, torch.tensor([0]), 4))
    for change, error in [
        ({"seeds": torch.tensor([0.5])}, WrongShape),
        ({"first_draw": -1}, WrongIndex),
        ({"first_draw": 2**32 - 3}, WrongIndex),
        ({"sigma": math.inf}, InvalidArgument),
    ]:
        with pytest.raises(error):
            linear.backend.ask(replace(good, noise=replace(good.noise, **change)), "")
    with pytest.raises(InvalidArgument, match="nothing else"):
        linear.backend.ask(replace(good, want_labels=True), "")
    assert linear.spent == 0


@pytest.mark.parametrize("sequential", [False, True])
def test_a_stopped_run_goes_on_to_the_same_certificates_at_no_extra_cost(linear, tmp_path, sequential):
    x, path = at(*np.linspace(0, 1, 30).tolist()), tmp_path / "votes"
    settings = {"sigma": SIGMA, "n": 2000, "sequential": sequential, "checkpoint": path}

    def stop(counting):
        if counting.evaluations:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        certify(linear, x, progress=stop, **settings)
    assert 0 < linear.spent < 10_000
    found = certify(linear, x, **settings)
    assert linear.spent == found.evaluations
    assert torch.equal(certify(linear, x, **settings).radii, found.radii) and linear.spent == found.evaluations
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("secrets.token_hex", lambda size: found.secret)
        assert torch.equal(certify(linear, x, **settings | {"checkpoint": None}).radii, found.radii)
    for model, rows, change in (
        (linear, x + 1, {}),
        (linear, x, {"n": 3000}),
        (linear.at({"w": torch.ones(3, 2)}), x, {}),
    ):
        with pytest.raises(BadFile, match="another"):
            certify(model, rows, **settings | change)


def test_a_slow_row_is_kept_part_of_the_way(linear, tmp_path, monkeypatch):
    settings = {"sigma": SIGMA, "n": 1000, "seed": 0}
    whole = certify(linear, at(0.5, 0.2), **settings)
    monkeypatch.setattr("zoracle.defense.ballots._LONGEST_SECONDS", 1e-9)

    def stop(counting):
        if counting.evaluations == 300:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        certify(linear, at(0.5, 0.2), checkpoint=tmp_path / "votes", progress=stop, **settings)
    found = certify(linear, at(0.5, 0.2), checkpoint=tmp_path / "votes", **settings)
    assert torch.equal(found.radii, whole.radii) and linear.spent == 4400


def test_votes_are_never_taken_for_those_of_other_rows_or_another_view(linear, tmp_path):
    """A fingerprint of big data covers only a sample of it."""
    items, settings = (
        [(row, 1) for row in at(*[1.0] * 500)],
        {"sigma": SIGMA, "n": 20, "checkpoint": tmp_path / "votes"},
    )
    certify(linear, items, **settings)
    items[123] = (-items[123][0], 1)
    with pytest.raises(BadFile, match="data"):
        certify(linear, items, **settings)
    with pytest.raises(InvalidArgument, match="view"):
        certify(linear.behind("x", lambda x: -x), items, **settings)

    class Jittered(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(3), 0

    with pytest.raises(BadFile, match="random transforms"):
        certify(linear, Jittered(), sigma=SIGMA, n=20)


def test_a_reload_in_mid_run_cannot_mix_two_models_votes(tmp_path):
    path = write_graph(tmp_path / "m.onnx", LINEAR, {"w": np.eye(3, 2, dtype=np.float32)})
    with serve(path) as server, connect(server.address) as model:

        def replace_model(counting):
            if counting.evaluations:
                write_graph(path, LINEAR, {"w": -np.eye(3, 2, dtype=np.float32)})
                server.reload()

        with pytest.raises(VersionMismatch):
            certify(model, at(1, 2), sigma=SIGMA, n=1000, progress=replace_model)


def test_certificates_keep_their_terms_in_a_file_a_table_and_a_curve(linear, tmp_path):
    x, y = at(1.0, -0.6, 0.0, 0.3, 0.9), torch.tensor([1, 0, 1, 0, 1])
    found = certify(linear, (x, y), sigma=SIGMA, n=1000, alpha=0.01, seed=7)
    assert (found.accuracy(), found.accuracy(0.75), found.certified()) == (0.6, 0.4, 0.8)
    found.save(tmp_path / "c.json")
    again = Certificates.load(tmp_path / "c.json")
    assert again.terms == found.terms and torch.equal(again.radii, found.radii) and again.accuracy(0.75) == 0.4
    terms = again.terms
    assert (terms.version, terms.sigma, terms.n, terms.alpha) == (linear.description.version, SIGMA, 1000, 0.01)
    assert "-0.4 to 0.666" in terms.units
    found.write_csv(tmp_path / "c.csv")
    table = list(csv.DictReader((tmp_path / "c.csv").read_text().splitlines()))
    assert [row["correct"] for row in table] == list("11001") and float(table[0]["radius"]) == found.radii[0]
    (line, _) = found.plot({"$earlier": again}).axes[0].lines
    assert list(line.get_ydata()) == pytest.approx([0.6, 0.4, 0.2, 0])
    assert certify(linear, (x, y), sigma=SIGMA, n=100, rows=3).rows.tolist() == [0, 2, 4]
    with pytest.raises(BadFile):
        Certificates.load(tmp_path / "c.csv")
    (tmp_path / "c.json").write_text((tmp_path / "c.json").read_text().replace(f'"sigma": {SIGMA}', '"sigma": null'))
    with pytest.raises(BadFile, match="sigma"):
        Certificates.load(tmp_path / "c.json")


def test_an_owner_serves_smoothed_labels(tmp_path):
    """The base model gives class 1 only on a thin slab, which smoothing removes."""
    text = """slab (float[N, 3] x) => (float[N, 2] logits) {
        a = MatMul(x, w)  b = Abs(a)  c = Mul(b, signs)  logits = Add(c, lead) }"""
    weights = {"w": NORMAL[:, None].numpy(), "signs": np.float32([1, 0]), "lead": np.float32([0, 0.05])}
    path, x = write_graph(tmp_path / "slab.onnx", text, weights), at(0.0, 1.0)
    with served(path) as plain:
        assert plain.predict(x).tolist() == [1, 0]
    with serve(path, smoothing={"sigma": SIGMA, "n": 300}, memory=1 << 20) as server, connect(server.address) as model:
        assert model.predict(x).tolist() == [0, 0] and model.spent == server.spent == 600
        assert evaluate(model, (x.repeat(100, 1), torch.tensor([0, 1] * 100))).accuracy == 0.5
        assert certify(model, x, sigma=SIGMA, n=200).labels.tolist() == [0, 0]
        with pytest.raises(NotPermitted, match=r"sigma 0\.5"):
            certify(model, x, sigma=0.01)
        with pytest.raises(NotPermitted, match="losses"):
            model.loss(x, torch.tensor([0, 0]))
    for options, cause in [({"tunable": "*"}, "only labels"), ({"smoothing": {"sigma": 1, "n": 5}}, "n = 11")]:
        assert cause in check(path, **{"smoothing": {"sigma": 1}} | options).problems[0]


def test_a_model_that_takes_one_row_at_a_time_or_a_second_input(tmp_path):
    text = """two (float[1, 3] x, int64[1, 1] flip) => (float[1, 2] logits) {
        f = Cast<to=1>(flip)  a = MatMul(x, w)  logits = Mul(a, f) }"""
    path = write_graph(tmp_path / "two.onnx", text, {"w": torch.stack([-NORMAL, NORMAL], 1).numpy()})
    with served(path) as model:
        found = certify(model, {"x": at(1.0, 1.0), "flip": torch.tensor([[1], [-1]])}, sigma=SIGMA, n=300, seed=8)
    assert found.labels.tolist() == [1, 0] and ((found.radii > 0.6) & (found.radii < 1)).all()


@pytest.mark.gpu
def test_a_gpu_draws_the_same_noise_and_votes(net_file, model, batch):
    noise = Noise(model.description.inputs[0].name, 2.0, torch.arange(12), 500)
    torch.testing.assert_close(noise.added(batch[0].cuda()).cpu(), noise.added(batch[0]), atol=1e-4, rtol=0)
    with served(net_file, device="cuda") as on_gpu:
        assert (votes(on_gpu, batch[0], noise) != votes(model, batch[0], noise)).float().mean() < 0.002
