"""Several oracles on one ledger, and what survives when one of them, or the ledger, dies."""

import collections
import contextlib
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from services import OracleProcess, free_port, program, wait_until
from support import DETERMINISTIC, relative_error
from wire import raw

from zoracle.client import connect, tune
from zoracle.client.backends.paying import Tag
from zoracle.client.backends.transport import OracleBackend
from zoracle.oracle import serve
from zoracle.oracle.ledger import PERMISSIONS, Database, Keys, Ledger, usage
from zoracle.oracle.ledger.tables import CHARGES
from zoracle.protos import errors

BUDGETS = {"auto": 20_000, "mezo": 4_000}
SERVED = {"tunable": "*", "keys": True} | DETERMINISTIC


def new_key(ledger, name="ann", budget=None):
    with Database(ledger) as database:
        return Keys(database).create(name, ["cnn"], PERMISSIONS, budget)


def billed(ledger):
    with Database(ledger) as database:
        lines = {line.key: line.evaluations for line in usage(database)}
        assert sum(lines.values()) == Ledger(database).spent
        return lines


@contextlib.contextmanager
def replicas(count, file, **options):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(OracleProcess(file, **options)) for _ in range(count)]


@pytest.mark.parametrize("whose", ["key", "oracle"])
def test_32_clients_on_3_replicas_never_overspend(net_file, ledger, batch, sized, whose):
    budget = sized(2_000, 30_000)
    keys = [new_key(ledger, budget=budget)] if whose == "key" else [new_key(ledger, f"k{n}") for n in range(4)]
    options = SERVED | {"ledger": ledger, "budget": budget if whose == "oracle" else None}
    together = threading.Barrier(32)

    def spend(number):
        """Until even one row is refused."""
        generator, admitted, most = random.Random(number), 0, 12
        with connect(oracles[number % 3].address, key=keys[number % len(keys)], patience=60) as model:
            together.wait(60)
            while most:
                rows = generator.randint(1, most)
                try:
                    admitted += len(model.loss(batch[0][:rows], batch[1][:rows]))
                except errors.BudgetExhausted:
                    most = rows - 1
            assert model.spent == admitted
        return admitted

    with replicas(3, net_file, **options) as oracles, ThreadPoolExecutor(32) as threads:
        admitted = list(threads.map(spend, range(32)))
    assert sum(admitted) == sum(billed(ledger).values()) == budget
    assert sum(map(bool, admitted)) > 16


def test_kills_under_load_lose_no_charge_and_double_none(net_file, ledger, batch, sized, record_property):
    key, answered, done, generator = new_key(ledger), {}, threading.Event(), random.Random(0)

    def load(number):
        with connect(oracle.address, key=key, patience=120) as model:
            while not done.is_set():
                tag = Tag(f"{number}-{len(answered)}")
                if number % 2:
                    model.tagged(tag).loss(*batch)
                else:
                    model.tagged(tag).differences(*batch, seeds=range(30))
                answered[f"{tag.name}/1/0"] = tag.evaluations
            return model.spent

    with OracleProcess(net_file, ledger=ledger, **SERVED) as oracle, ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(load, number) for number in range(4)]
        try:
            for _ in range(sized(5, 50)):
                wait_until(lambda start=len(answered): len(answered) > start + 12)  # noqa: B008
                time.sleep(generator.uniform(0, 0.1))
                oracle.kill()
                oracle.start()
        finally:
            done.set()
        spent = sum(caller.result() for caller in callers)
    with Database(ledger) as database, database.transaction() as connection:
        charges = connection.execute(sa.select(CHARGES.c.request_id, CHARGES.c.evaluations, CHARGES.c.repeats)).all()
    assert collections.Counter(charge[:2] for charge in charges) == collections.Counter(answered.items())
    assert spent == sum(answered.values()) == billed(ledger)["ann"]
    assert any(charge.repeats for charge in charges), "no kill fell between a charge and its answer"
    record_property("charges, and those that were repeated", (len(charges), sum(c.repeats > 0 for c in charges)))


def tuned(address, key, data, method, at_step=lambda _: None, **options):
    """The result, and every query's batch and probes."""
    asked, real = [], OracleBackend.ask

    def ask(backend, query, request_id):
        message = query.to_proto()
        message.ClearField("offset")  # rounding may differ with the stacks
        asked.append(message)
        return real(backend, query, request_id)

    with pytest.MonkeyPatch.context() as patch, connect(address, key=key, patience=60, **options) as model:
        patch.setattr(OracleBackend, "ask", ask)
        result = tune(
            model, data, budget=BUDGETS[method], method=method, progress=lambda progress: at_step(progress.done)
        )
        assert result.status == "finished" and model.spent == result.evaluations
    return result, asked


@pytest.fixture(scope="module")
def data():
    labels = torch.arange(400) % 2
    return torch.rand(400, 1, 8, 8, generator=torch.Generator().manual_seed(0)) + labels.view(-1, 1, 1, 1), labels


@pytest.mark.parametrize("method", BUDGETS)
def test_tuning_is_the_same_on_one_replica_or_three_and_whichever_are_lost(net_file, tmp_path, data, method):
    ledger, killed = str(tmp_path / "ledger"), []
    keys = {name: new_key(ledger, name) for name in ("calm", "spread", "one-lost", "outage")}

    def soon(disturb):
        """From another thread, so that it falls within a step."""
        once = threading.Timer(0.005, lambda: killed.append(disturb()))
        return lambda step: step == 2 and once.ident is None and once.start()

    with replicas(3, net_file, ledger=ledger, **SERVED) as (first, *rest):
        every = ",".join(oracle.address for oracle in (first, *rest))
        calm, expected = tuned(first.address, keys["calm"], data, method)
        runs = [
            tuned(every, keys["spread"], data, method),
            tuned(
                first.address, keys["outage"], data, method, soon(lambda: (first.kill(), time.sleep(1), first.start()))
            ),
            tuned(every, keys["one-lost"], data, method, soon(first.kill)),
        ]
    assert len(killed) == 2 and len(calm.history) > 4
    assert billed(ledger) == dict.fromkeys(keys, calm.evaluations)
    for result, asked in runs:
        assert asked == expected
        assert result.best.held_out_loss < 0.8 * calm.before.held_out_loss
        # Replicas round a sum of seeded steps differently, and under MeZO a change of 3e-8 grows to 0.3 in 12 steps.
        if method != "mezo":
            assert result.best.held_out_loss == pytest.approx(calm.best.held_out_loss, rel=0.02, abs=1e-3)


def test_a_replica_that_hangs_or_is_missing_is_passed_over(net_file, server, batch, monkeypatch):
    monkeypatch.setattr("zoracle.client.backends.transport.FREE_CALL_SECONDS", 0.5)
    with OracleProcess(net_file, tunable="*") as frozen:
        with connect(f"127.0.0.1:{free_port()},{frozen.address},{server.address}") as model:
            assert len(model.loss(*batch)) == 12
            psutil.Process(frozen.process.pid).suspend()
            assert model.remaining is None
        with connect(f"{frozen.address},{server.address}") as model:
            assert len(model.loss(*batch)) == 12


def test_a_connection_works_beside_a_data_loaders_forked_workers(server, data):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 100, num_workers=2)
    with connect(server.address, parallel=2) as model:
        found = [model.differences(x, y, seeds=range(6), per_row=True) for _ in range(2) for x, y in loader]
        expected = model.differences(*data, seeds=range(6), per_row=True)
    assert relative_error(torch.cat(found, 1), expected.repeat(1, 2)) < 0.05


def test_queries_are_refused_while_the_ledger_is_down(net_file, postgres, batch):
    ledger = postgres.new_database()
    key = new_key(ledger)
    with serve(net_file, ledger=ledger, **SERVED) as server, raw(server.address) as stub:

        def ready():
            reply = health_pb2_grpc.HealthStub(stub.channel).Check(
                health_pb2.HealthCheckRequest(service="zoracle.v1.Oracle")
            )
            return reply.status == reply.SERVING

        with (
            connect(server.address, key=key, patience=0) as hasty,
            connect(server.address, key=key, patience=60) as model,
        ):
            postgres.stop()
            try:
                with pytest.raises(errors.LedgerDown) as refused:
                    hasty.loss(*batch)
                assert str(postgres.port) not in str(refused.value)
                wait_until(lambda: not ready())
            finally:
                (restart := threading.Timer(0.2, postgres.start)).start()
            model.loss(*batch)
            restart.join()
            wait_until(ready)
            assert (hasty.spent, model.spent, server.spent) == (0, 12, 12)


@contextlib.contextmanager
def nginx(folder, certificates, upstreams):
    """deploy/nginx.conf, with its addresses and files replaced."""
    address, command = f"127.0.0.1:{free_port()}", program("nginx", "/usr/sbin")
    site = (Path(__file__).parents[1] / "deploy/nginx.conf").read_text()
    for old, new in {
        "server 127.0.0.1:50051": f"server {upstreams[0]}",
        "server 127.0.0.1:50052": f"server {upstreams[1]}",
        "listen 443": f"listen {address}",
        "/etc/zoracle/tls/tls.crt": certificates / "server.pem",
        "/etc/zoracle/tls/tls.key": certificates / "server.key",
    }.items():
        assert old in site
        site = site.replace(old, str(new))
    places = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    whole = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {places}\n{site} }}"
    (folder / "nginx.conf").write_text(whole)
    with subprocess.Popen([command, "-p", folder, "-c", "nginx.conf", "-e", "log"]) as process:
        try:
            wait_until((folder / "pid").exists)
            yield address
        finally:
            process.terminate()


def test_training_works_through_nginx_with_tls(net_file, tmp_path, certificates, data):
    ledger, ca, lost = str(tmp_path / "ledger"), certificates / "ca.pem", []
    keys = {name: new_key(ledger, name) for name in ("direct", "proxied", "large")}
    with (
        replicas(2, net_file, ledger=ledger, **SERVED | {"replicas": 2}) as oracles,
        nginx(tmp_path, certificates, [oracle.address for oracle in oracles]) as address,
    ):
        direct, expected = tuned(oracles[0].address, keys["direct"], data, "auto")
        with pytest.raises(errors.BadKey, match="needs a key"):
            connect(address, ca=ca)
        with connect(address, key=keys["large"], ca=ca) as model:
            assert len(model.predict(torch.zeros(40_000, 1, 8, 8))) == 40_000  # past nginx's own limit on a body
        killer = threading.Timer(0.005, lambda: lost.append(oracles[1].kill()))
        proxied, asked = tuned(
            address,
            keys["proxied"],
            data,
            "auto",
            lambda step: step == 3 and not killer.ident and killer.start(),
            ca=ca,
        )
    assert lost and asked == expected
    assert proxied.best.held_out_loss < 0.8 * proxied.before.held_out_loss
    assert billed(ledger) == {"direct": direct.evaluations, "proxied": direct.evaluations, "large": 40_000}
