"""A whole deployment on one Linux machine, with a worker disconnected during a fit.

    sudo python deploy/smoke_test.py

The S3 server, the scheduler, two workers and the driver each get a network namespace, on an
isolated bridge. Dask uses TLS. It needs iproute2, OpenSSL 3 and distlearn[test].
"""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

lazy import fsspec
lazy import numpy as np
lazy import zarr
lazy from distributed import Client

lazy import distlearn as dl

HOSTS = ["s3", "scheduler", "worker1", "worker2", "driver"]
ADDRESSES = {host: f"192.0.2.{i}" for i, host in enumerate(HOSTS, 1)}
SCHEDULER = f"tls://{ADDRESSES['scheduler']}:8786"
STORAGE_OPTIONS = {
    "endpoint_url": f"http://{ADDRESSES['s3']}:9000",
    "key": "smoke-test",
    "secret": "smoke-test",
    "client_kwargs": {"region_name": "eu-west-1"},
}
NO_DASHBOARD = "--no-dashboard --dashboard-address 127.0.0.1:0"
TIMEOUT_SECONDS = 600


def run_ip_command(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def create_network(prefix: str, cleanup: ExitStack) -> None:
    for name in ["switch", *HOSTS]:
        run_ip_command(f"netns add {prefix}-{name}")
        cleanup.callback(run_ip_command, f"netns delete {prefix}-{name}")
    switch = f"-n {prefix}-switch link"
    run_ip_command(f"{switch} add hub up type bridge")
    for host in HOSTS:
        run_ip_command(f"{switch} add {host} type veth peer name eth0 netns {prefix}-{host}")
        run_ip_command(f"{switch} set dev {host} master hub up")
        run_ip_command(f"-n {prefix}-{host} address add {ADDRESSES[host]}/24 dev eth0")
        run_ip_command(f"-n {prefix}-{host} link set eth0 up")
        run_ip_command(f"-n {prefix}-{host} link set lo up")


def run_smoke_test() -> int:
    prefix = f"distlearn{os.getpid()}"
    with ExitStack() as cleanup:
        tls = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "tls")
        subprocess.run(["sh", Path(__file__).with_name("tls.sh"), tls], check=True)
        create_network(prefix, cleanup)
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}

        def start_process(host: str, arguments: str) -> subprocess.Popen:
            script = f'. "$0" && exec "$1" {arguments}'
            shell = ["sh", "-c", script, tls / "environment", sys.executable]
            command = ["ip", "netns", "exec", f"{prefix}-{host}", *shell]
            process = subprocess.Popen(command, env=environment, start_new_session=True)
            cleanup.callback(stop_process, process)
            return process

        start_process("s3", f"-m moto.server --host {ADDRESSES['s3']} --port 9000 2>/dev/null")
        start_process("scheduler", f"-m dask scheduler --host {SCHEDULER} {NO_DASHBOARD}")
        for host in ("worker1", "worker2"):
            options = f"--host {ADDRESSES[host]} --name {host} --nthreads 1 {NO_DASHBOARD}"
            start_process(host, f"-m dask worker {SCHEDULER} {options}")
        return start_process("driver", f"{shlex.quote(__file__)} {prefix}").wait(TIMEOUT_SECONDS)


def stop_process(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_driver(prefix: str) -> None:
    wait_for_port(ADDRESSES["s3"], 9000)
    fsspec.filesystem("s3", **STORAGE_OPTIONS).mkdir("smoke-test")
    store = "s3://smoke-test/train.zarr"
    X = np.random.default_rng(0).normal(size=(300_000, 4)).astype("float32")
    group = zarr.create_group(store, storage_options=STORAGE_OPTIONS)
    group.create_array("X", data=X, chunks=(37_500, 4))
    group.create_array("y", data=np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2], chunks=(37_500,))
    data = [dl.read_zarr(store, name, storage_options=STORAGE_OPTIONS) for name in "Xy"]

    def fit_model(callback=None) -> bytes:
        solver = dl.WaypointGradientDescent(max_runs=8, callback=callback)
        parameters = {"alpha": 1e-5, "solver": solver, "random_state": 0}
        model = dl.RandomFeatureRegressor(dl.RandomFourier(n_components=64), **parameters)
        return model.fit(*data).coef_.tobytes()

    def disconnect_worker(state: dict) -> None:
        if state["nit"] == 3:
            print("Disconnecting worker2.", flush=True)
            run_ip_command(f"-n {prefix}-switch link set dev worker2 nomaster")

    with Client(SCHEDULER, timeout=120) as client:
        client.wait_for_workers(2)
        assert all(address.startswith("tls://") for address in client.nthreads())
        expected = fit_model()
        assert fit_model(disconnect_worker) == expected, "The models differ."
        (survivor,) = client.nthreads()
        assert ADDRESSES["worker1"] in survivor
    print("With a worker disconnected, the fit gave the same bits.")


def wait_for_port(host: str, port: int) -> None:
    for _ in range(240):
        with suppress(OSError), socket.create_connection((host, port), timeout=1):
            return
        time.sleep(0.5)
    raise TimeoutError(f"Nothing listens on {host}:{port}.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    sys.exit(run_driver(sys.argv[1]) if sys.argv[1:] else run_smoke_test())
