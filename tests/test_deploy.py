import asyncio
import os
import runpy
import subprocess
import sys
from pathlib import Path

import dask
import pytest
import yaml
from distributed import Client, Security, Worker

from tests.clusters import start_threaded_cluster, wait_until

DEPLOY = Path(__file__).parent.parent / "deploy"


def is_dashboard_on_loopback(command):
    tokens = command.replace("=", " ").split()
    return tokens[tokens.index("--dashboard-address") + 1] == "127.0.0.1:0"


def test_compose_exposes_nothing():
    compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
    assert compose["networks"] == {"default": {"internal": True}}
    services = compose["services"]
    assert not any({"ports", "network_mode"} & service.keys() for service in services.values())
    assert all(
        is_dashboard_on_loopback(services[name]["command"]) for name in ("scheduler", "worker")
    )


def test_kubernetes_admits_only_its_own_pods():
    job, policy = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    cluster = job["spec"]["cluster"]["spec"]
    assert cluster["scheduler"]["service"]["type"] == "ClusterIP"
    for role in ("scheduler", "worker"):
        assert is_dashboard_on_loopback(" ".join(cluster[role]["spec"]["containers"][0]["args"]))
    selector = {"matchLabels": {"dask.org/cluster-name": job["metadata"]["name"]}}
    assert policy["spec"]["podSelector"] == selector
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": selector}]}]


def create_slurm_cluster(key_directory):
    create_cluster = runpy.run_path(str(DEPLOY / "slurm.py"))["create_cluster"]
    return create_cluster("lo", "normal", str(key_directory))


def test_slurm_job_is_replaced_after_its_worker_exits(tmp_path, monkeypatch):
    log = tmp_path / "commands.log"
    log.touch()
    for command in ("sbatch", "scancel"):
        (tmp_path / command).write_text(f"#!/bin/sh\necho {command} >> '{log}'\necho 7\n")
        (tmp_path / command).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    async def run_worker_briefly(name):
        options = {"host": "127.0.0.1", "protocol": "tls", "dashboard_address": "127.0.0.1:0"}
        async with Worker(
            cluster.scheduler_address, name=name, security=cluster.security, nthreads=1, **options
        ):
            while not cluster.observed:
                await asyncio.sleep(0.01)

    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10ms"}),
        create_slurm_cluster(tmp_path) as cluster,
    ):
        cluster.adapt(minimum_jobs=1, maximum_jobs=1, interval="50ms")
        wait_until(lambda: cluster.requested)
        cluster.sync(run_worker_briefly, *cluster.requested)
        wait_until(lambda: log.read_text().count("sbatch") > 1 and cluster.requested, timeout=20)
        assert log.read_text().count("sbatch") == 2


def test_slurm_requirements_are_documented():
    manual = (DEPLOY.parent / "docs" / "deployment.md").read_text()
    assert "pip install dask-jobqueue cryptography" in manual


def test_slurm_workers_require_tls(tmp_path):
    with create_slurm_cluster(tmp_path) as cluster:
        script = cluster.job_script()
        assert cluster.scheduler_address.startswith("tls://127.0.0.1:")
    assert "#SBATCH -p normal" in script
    assert f"--tls-key {tmp_path}" in script
    assert is_dashboard_on_loopback(script)


def test_tls_script_admits_only_its_own_keys(tmp_path):
    def create_security(directory):
        subprocess.run(["sh", DEPLOY / "tls.sh", directory], check=True, capture_output=True)
        shell = ["sh", "-c", '. "$0" && env', directory / "environment"]
        lines = subprocess.check_output(shell, env={}, text=True).splitlines()
        settings = dask.config.collect_env(dict(line.split("=", 1) for line in lines))
        with dask.config.set(dask.config.merge(dask.config.config, settings)):
            return Security()

    trusted, untrusted = (create_security(tmp_path / name) for name in ("it's quoted", "other"))
    assert trusted.require_encryption
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.glob("*/*"))
    untrusted.tls_ca_file = trusted.tls_ca_file
    with start_threaded_cluster(1, protocol="tls://", security=trusted) as client:
        assert client.submit(abs, -1).result() == 1
        with pytest.raises(OSError, match="tls://"):
            Client(client.scheduler.address, security=untrusted, timeout=1)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="making network namespaces needs root")
def test_smoke_test_passes_and_removes_namespaces():
    def list_namespaces():
        return subprocess.check_output(["ip", "netns", "list"])

    before = list_namespaces()
    output = subprocess.check_output([sys.executable, DEPLOY / "smoke_test.py"], text=True)
    assert "the same bits" in output
    assert list_namespaces() == before
