"""deploy/ against the schemas of its tools, and against itself. No container is run."""

import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from zoracle.oracle import check
from zoracle.oracle.settings import read_settings

DEPLOY = Path(__file__).parents[1] / "deploy"


def manifests():
    files = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["resources"]
    assert {DEPLOY / file for file in files} == set((DEPLOY / "kubernetes").iterdir())
    return [manifest for file in files for manifest in yaml.safe_load_all((DEPLOY / file).read_text())]


def test_the_manifests_fit_the_strict_schema_of_kubernetes():
    for manifest in manifests():
        kubernetes_validate.validate(manifest, "1.34", strict=True)
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(manifest | {"spce": {}}, "1.34", strict=True)


def test_the_compose_file_fits_its_schema():
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "compose-spec", DEPLOY / "compose.yaml"]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="the docs' commands are for a POSIX shell")
def test_the_password_that_the_docs_make_has_no_newline():
    """`initdb` would strip one and PGPASSWORD keep it, so that the oracle could not log in."""
    docs = (DEPLOY.parent / "docs" / "reference" / "deployment.md").read_text("utf-8")
    (line,) = [line for line in docs.splitlines() if "secret generic zoracle-ledger" in line]
    kubectl = 'kubectl() { cat "${6#password=}"; }'
    stored = subprocess.run(["sh", "-c", f"{kubectl}; {line}"], capture_output=True, check=True).stdout
    assert len(stored) == 64 and stored.isalnum()


def test_the_settings_agree_with_the_containers(net_file, certificates, tmp_path):
    settings = read_settings(DEPLOY / "oracle.toml", {})
    compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    (deployment,) = [manifest["spec"] for manifest in manifests() if manifest["kind"] == "Deployment"]
    (container,) = (pod := deployment["template"]["spec"])["containers"]

    assert settings.replicas == deployment["replicas"] == compose["oracle"]["deploy"]["replicas"]
    assert settings.drain_seconds < pod["terminationGracePeriodSeconds"]
    assert [f"0.0.0.0:{port['containerPort']}" for port in container["ports"]] == [settings.listen, settings.metrics]
    database = settings.ledger.partition("@")[2].partition(":")[0]
    assert database in compose and database in [m["metadata"]["name"] for m in manifests() if m["kind"] == "Service"]
    folders = {file.parent.as_posix() for file in (settings.tls.certificate, settings.models["model"].file)}
    assert folders < {mount["mountPath"] for mount in container["volumeMounts"]}
    assert folders < {volume.split(":")[1] for volume in compose["oracle"]["volumes"]}

    tls = {"certificate": certificates / "server.pem", "private_key": certificates / "server.key"}
    assert check(DEPLOY / "oracle.toml", file=net_file, tls=tls, ledger=tmp_path / "ledger").problems == []
