"""Keys, permissions, TLS, and where an oracle may listen."""

import contextlib
import logging
import shlex
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from services import write_config
from support import write_graph
from wire import ask, bearer, named, outcome, raw, request

from zoracle.client import connect, tune
from zoracle.client.backends.channels import Security
from zoracle.core.permissions import with_needs
from zoracle.oracle import SERVER_OPTIONS, add_oracle, check, serve
from zoracle.oracle.ledger import PERMISSIONS, Keys
from zoracle.oracle.ledger.tables import ACCOUNTS
from zoracle.protos import errors
from zoracle.protos import oracle_pb2 as pb


@pytest.fixture(scope="module")
def config(net_file, tmp_path_factory):
    everything = {"file": net_file, "tunable": "*", "share_weights": True, "share_outputs": True}
    models = {"open": everything, "confidential": {"file": net_file}}
    return write_config(tmp_path_factory.mktemp("keyed") / "oracle.toml", {"keys": True, "models": models})


@pytest.fixture(scope="module")
def keyed(config):
    with serve(config) as server:
        yield server


@pytest.fixture
def new_key(keyed, request):
    keys, name = Keys(keyed.oracle.database), f"key{request.node.name.encode().hex()[-50:]}"
    return lambda *arguments, **options: (keys.create(name, ["open"], *arguments, **options), keys, name)


def every_method(stub, message, metadata):
    reflect = reflection_pb2_grpc.ServerReflectionStub(stub.channel).ServerReflectionInfo
    calls = {"Reflection": (reflect, iter([reflection_pb2.ServerReflectionRequest(list_services="")]))}
    for method in pb.DESCRIPTOR.services_by_name["Oracle"].methods:
        sent = message if method.input_type.name == "QueryRequest" else pb.ModelRequest(model="open")
        calls[method.name] = getattr(stub, method.name), iter([sent]) if method.client_streaming else sent
    return {name: outcome(lambda c=call, s=sent: c(s, metadata=metadata)) for name, (call, sent) in calls.items()}


def test_without_a_valid_key_every_method_but_health_is_refused(keyed, new_key, batch):
    secret, keys, name = new_key(PERMISSIONS)
    with raw(keyed.address) as stub:
        message = request(stub, *batch, want_losses=True, metadata=bearer(secret))
        allowed = every_method(stub, message, bearer(secret))
        assert len(allowed) == 6 and all(replies and not reason for replies, reason, _ in allowed.values())
        assert "zoracle.v1.Oracle" in str(allowed["Reflection"][0])
        spent = keyed.spent
        wrong = [None, bearer(""), bearer(secret[:-1]), bearer("' OR ''='"), [("authorization", secret)]]
        found = [every_method(stub, message, metadata) for metadata in [*wrong, bearer("x") + bearer(secret)]]
        keys.revoke(name)
        found.append(every_method(stub, message, bearer(secret)))
        assert {(len(replies), reason) for one in found for replies, reason, _ in one.values()} == {(0, "BAD_KEY")}
        assert keyed.spent == spent
        for service in ("", "zoracle.v1.Oracle"):
            reply = health_pb2_grpc.HealthStub(stub.channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == reply.SERVING


def test_a_call_left_open_does_not_outlast_a_revocation(keyed, new_key, batch):
    secret, keys, name = new_key(["labels", "losses"])
    with raw(keyed.address) as stub:
        message = request(stub, *batch, want_losses=True, metadata=bearer(secret))

        def slowly():
            time.sleep(0.3)
            keys.revoke(name)
            time.sleep(1.2)
            yield message

        assert outcome(lambda: stub.Query(slowly(), metadata=bearer(secret)))[:2] == ([], "BAD_KEY")


def test_a_key_without_tuning_gets_no_tensors_name(keyed, new_key, net, batch):
    metadata, names = bearer(new_key(["labels", "losses", "outputs"])[0]), list(net.state_dict())
    with raw(keyed.address) as stub:

        def told(guess):
            asked = {"metadata": metadata, "want_losses": True}
            offset = pb.Offset(dense=named({guess: torch.zeros(4)}))
            messages = [
                request(stub, *batch, coordinates={guess: [0]}, **asked),
                request(stub, *batch, offset=offset, **asked),
                request(stub, *batch, mu=0.1, weight_directions={"seeds": [1], "scales": {guess: 1}}, **asked),
                request(stub, *batch, mu=0.1, weight_directions={"seeds": [1]}, **asked),
                request(stub, *batch, offset={"steps": {"seeds": [1]}, "sizes": [1]}, **asked),
                request(stub, *batch, mu=0.1, input_probes={"input": guess, "directions": {"seeds": [1]}}, **asked),
            ]
            found = [every_method(stub, message, metadata) for message in messages]
            assert {one["Query"][1] for one in found} == {"UNKNOWN_TENSOR"}
            return repr(found)

        wrong_guess = told("0.biaz")
        assert not any(name in wrong_guess for name in names)
        assert told("0.bias").replace("0.bias", "0.biaz") == wrong_guess


@pytest.mark.parametrize("permissions", [*map(with_needs, ["labels", "losses", "outputs", "tuning"]), PERMISSIONS])
def test_each_permission_opens_its_own_queries(keyed, new_key, batch, permissions):
    secret, _, _ = new_key(permissions)
    with raw(keyed.address) as stub:
        asked = {
            "labels": {"want_labels": True},
            "losses": {"mu": 0.1, "input_probes": {"input": "input", "directions": {"seeds": [1]}}},
            "outputs": {"want_outputs": True},
            "tuning": {"coordinates": {"0.bias": [0]}},
        }
        asked["losses"]["input_probes"]["input"] = keyed.models["open"].description.inputs[0].name
        keyed_call = {"metadata": bearer(secret)}
        found = {kind: ask(stub, request(stub, *batch, **f, **keyed_call), **keyed_call) for kind, f in asked.items()}
        found["weights"] = outcome(lambda: stub.GetWeights(pb.ModelRequest(), **keyed_call))
    assert {kind for kind, (_, reason, _) in found.items() if reason is None} == set(permissions) - {"private"}


def test_a_new_key_gets_labels_alone_and_each_refusal_names_the_command_that_lifts_it(keyed, config, batch, zoracle):
    _, secret, said = zoracle("keys", "create", config, "new", "--model", "open", "--unlimited")
    assert "only for labels" in said
    x, y = batch
    for attempt, listed in [
        (lambda model: tune(model, (x.repeat(10, 1, 1, 1), y.repeat(10)), budget=3000), "labels,losses"),
        (lambda model: model.outputs(x), "labels,losses,outputs"),
        (lambda model: model.differences(x, y, seeds=[1]), "labels,losses,outputs,tuning"),
        (lambda model: model.weights(), "labels,losses,outputs,tuning,weights"),
    ]:
        with connect(keyed.address, key=secret) as model:
            assert len(model.predict(x)) == 12
            with pytest.raises(errors.ZoracleError, match=f"KEY_NAME {listed} ") as refused:
                attempt(model)
            assert model.spent == 12
        words = shlex.split(str(refused.value).split("`")[1])[1:]
        assert zoracle(*({"oracle.toml": config, "KEY_NAME": "new"}.get(word, word) for word in words))[0] == 0
        with connect(keyed.address, key=secret) as model:
            attempt(model)


def test_losses_give_a_linear_model_away_as_check_says(tmp_path):
    weight = torch.randn(64, 10, generator=torch.Generator().manual_seed(0))
    graph = "g (float[n, 64] x) => (float[n, 10] y) { y = MatMul(x, w) }"
    file = write_graph(tmp_path / "m.onnx", graph, {"w": weight})
    assert "solve for the weights of a linear model" in check(file).models[0].exposes[1]
    with serve(file) as server, connect(server.address) as model:
        found = -model.loss(torch.eye(64).repeat_interleave(10, 0), torch.arange(10).repeat(64)).view(64, 10)
        assert model.spent == 640
    torch.testing.assert_close(found.float(), weight.log_softmax(1))


def test_an_older_key_with_losses_alone_keeps_them_but_for_those_that_are_labels(keyed, new_key, batch):
    secret, _, name = new_key()
    with keyed.oracle.database.transaction() as connection:
        connection.execute(ACCOUNTS.update().where(ACCOUNTS.c.key == name).values(permissions="losses"))
    probes = {"input": keyed.models["open"].description.inputs[0].name, "directions": {"seeds": [1]}}
    with raw(keyed.address) as stub:
        for loss, reason in [("cross_entropy", None), ("error_rate", "NOT_PERMITTED"), ("margin", "NOT_PERMITTED")]:
            for asked in ({"want_losses": True}, {"mu": 0.1, "input_probes": probes}):
                message = request(stub, *batch, loss=loss, metadata=bearer(secret), **asked)
                assert ask(stub, message, metadata=bearer(secret))[1] == reason


def test_a_model_barred_to_a_key_looks_like_none(keyed, new_key):
    secret, keys, name = new_key()
    for asked in ("confidential", "missing"):
        with pytest.raises(errors.UnknownModel, match=f"has no model '{asked}'; choose one of open$"):
            connect(keyed.address, model=asked, key=secret)
    keys.allow(name, "open", [])
    with pytest.raises(errors.NotPermitted, match="none of this oracle's models"):
        connect(keyed.address, key=secret)


def test_a_key_cannot_use_anothers_offsets_or_receipts(keyed, new_key, batch):
    secret, keys, name = new_key(["labels", "losses", "tuning"])
    mine, theirs = ({"metadata": bearer(key)} for key in (secret, keys.create(name + "2", ["open"], PERMISSIONS)))
    with raw(keyed.address) as stub, connect(keyed.address, key=secret) as model:
        moved = model.at({"0.bias": torch.ones(4)})
        moved.loss(*batch)
        message = request(stub, *batch, want_losses=True, request_id="same", **mine)
        assert [ask(stub, message, **who)[0][0].charged for who in (mine, theirs, mine)] == [12, 12, 0]
        message.offset.cached = moved.offset.digest
        assert [ask(stub, message, **who)[1] for who in (mine, theirs)] == [None, "NOT_CACHED"]
        keys.allow(name, "open", ["labels", "losses"])
        message.request_id = "another"
        assert ask(stub, message, **mine)[:2] == ([], "UNKNOWN_TENSOR")


def test_keys_stay_out_of_logs_and_checkpoints(keyed, new_key, batch, tmp_path, caplog, monkeypatch):
    secret, _, name = new_key(["labels", "losses", "tuning"], budget=30_000)
    monkeypatch.setenv("ZORACLE_KEY", secret)
    data = torch.cat([batch[0]] * 10), torch.cat([batch[1]] * 10)
    with caplog.at_level(logging.DEBUG), connect(keyed.address) as model:
        tuned = tune(model, data, checkpoint=tmp_path / "checkpoint")
        assert model.remaining == 30_000 - tuned.evaluations
        with pytest.raises(errors.BadKey) as refused:
            connect(keyed.address, key=secret + "0")
    assert name in caplog.text
    for text in (caplog.text, repr(model), repr(Security(secret)), str(refused.value)):
        assert secret[4:] not in text
    assert secret[4:].encode() not in (tmp_path / "checkpoint").read_bytes()


@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({}, ["keys", "tls"]),
        ({"proxy_provides": "tls"}, ["keys"]),
        ({"proxy_provides": "keys"}, ["tls"]),
        ({"proxy_provides": ["keys", "tls"]}, []),
    ],
)
def test_listening_beyond_loopback_needs_keys_and_tls(net_file, options, lacking):
    problems = check(net_file, listen="0.0.0.0:0", **options).problems
    assert [what for what in ("keys", "tls") if any(f'add "{what}"' in problem for problem in problems)] == lacking
    assert len(problems) == len(lacking)
    if lacking:
        with pytest.raises(errors.BadModel, match="listening on"):
            serve(net_file, listen="0.0.0.0:0", **options)


@pytest.mark.parametrize("address", ["oracle.invalid:443", "localhost.invalid:1", "127.0.0.1.invalid:1"])
def test_the_client_sends_no_key_in_clear_to_another_host(address, monkeypatch):
    monkeypatch.setattr(grpc, "insecure_channel", lambda *_: pytest.fail("a channel was opened"))
    assert Security("secret").encrypts(address)
    with pytest.raises(errors.InvalidArgument, match="without TLS"):
        connect(address, key="secret", tls=False)


def test_tls_and_mutual_tls(net_file, certificates, batch):
    def pair(name):
        return {"certificate": certificates / f"{name}.pem", "private_key": certificates / f"{name}.key"}

    ca = certificates / "ca.pem"
    with (
        serve(net_file, tls=pair("server")) as plain,
        serve(net_file, tls=pair("server") | {"client_ca": ca}) as mutual,
    ):
        with connect(plain.address, ca=ca) as one, connect(mutual.address, ca=ca, **pair("client")) as other:
            assert torch.equal(one.loss(*batch), other.loss(*batch))
        for server, options, hint in [
            (plain, {}, "If the server uses TLS"),
            (plain, {"tls": True}, "from a public authority"),
            (plain, {"ca": certificates / "stranger.pem"}, "from a public authority"),
            (mutual, {"ca": ca}, "mutual TLS"),
            (mutual, {"ca": ca, **pair("stranger")}, "mutual TLS"),
        ]:
            with pytest.raises(errors.Unreachable, match=hint):
                connect(server.address, **options)
    mismatched = pair("server") | {"private_key": certificates / "client.key"}
    assert "KEY_VALUES_MISMATCH" in check(net_file, tls=mismatched).problems[0]
    with pytest.raises(errors.BadFile, match="give PEM files"):
        connect("127.0.0.1:1", ca=net_file)


def test_an_embedded_oracle_has_the_same_guards_and_leaves_the_servers_threads_free(config, net_file, batch):
    with ThreadPoolExecutor(1) as threads, contextlib.ExitStack() as stack:
        server, entered, release = grpc.server(threads, options=SERVER_OPTIONS), threading.Event(), threading.Event()
        own = grpc.unary_unary_rpc_method_handler(lambda sent, _: entered.set() or (release.wait(30) and sent))
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("owner.Echo", {"Echo": own})])
        with pytest.raises(errors.BadModel, match="set keys = true"):
            add_oracle(server, net_file)
        oracle = stack.enter_context(add_oracle(server, config))
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        stack.callback(lambda: server.stop(0).wait())

        echo = stack.enter_context(raw(address)).channel.unary_unary("/owner.Echo/Echo").future(b"hello")
        assert entered.wait(30)
        with pytest.raises(errors.BadKey, match="needs a key"):
            connect(address)
        with connect(address, key=Keys(oracle.database).create("embedded", ["open"], budget=20)) as model:
            assert len(model.predict(batch[0])) == 12
            with pytest.raises(errors.BudgetExhausted):
                model.predict(batch[0])
        release.set()
        assert echo.result() == b"hello"
