"""Fits on workers that SLURM starts. Run it on a node that they can reach:

    python deploy/slurm.py STORE MODEL --interface ib0 --queue normal

The store has arrays X and y. It and the model's directory are on the shared file system.
Requires dask-jobqueue and cryptography.
"""

import argparse
import tempfile
from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Client, Security

import distlearn as dl


class ResubmittingCluster(SLURMCluster):
    """Dask keeps an expired job in `plan`, so `adapt` would never submit a replacement."""

    @property
    def plan(self) -> set[str]:
        return self.requested


def create_cluster(interface: str, queue: str | None, key_directory: str) -> SLURMCluster:
    """Other users share the network, so connections require the keys generated here."""
    return ResubmittingCluster(
        queue=queue,
        cores=8,
        processes=1,  # Dask does not detect the end of a job with several workers
        memory="32GiB",
        walltime="01:00:00",
        interface=interface,
        protocol="tls://",
        security=Security.temporary(),
        shared_temp_directory=key_directory,
        scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit on workers that SLURM starts.")
    parser.add_argument("store")
    parser.add_argument("model", type=Path)
    parser.add_argument("--interface", required=True, help="of the cluster's internal network")
    parser.add_argument("--queue")
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_args()

    X, y = dl.read_zarr(options.store, "X"), dl.read_zarr(options.store, "y")
    model = dl.RandomFeatureRegressor(checkpoint=f"{options.model}.checkpoint")
    with (
        tempfile.TemporaryDirectory(dir=options.model.resolve().parent) as key_directory,
        create_cluster(options.interface, options.queue, key_directory) as cluster,
        Client(cluster) as client,
    ):
        # A fixed range, so that jobs which reach their time limit are replaced.
        cluster.adapt(minimum_jobs=options.jobs, maximum_jobs=options.jobs)
        client.wait_for_workers(1)
        dl.save(model.fit(X, y), options.model)


if __name__ == "__main__":
    main()
