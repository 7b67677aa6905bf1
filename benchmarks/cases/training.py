"""The costs of a round of the network's training, and a projection from them to a billion rows."""

import pickle
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import dask.array as da

import distlearn as dl
from benchmarks.cases.kernel import measure_gemm_gflops
from benchmarks.cases.rounds import BILLION, COUNTERS, read_counters, start_cluster_process
from benchmarks.raw_tables import Table, load_tables, make_distlearn, split_target
from benchmarks.results import Row, format_seconds
from benchmarks.runner import Runner
from benchmarks.timing import measure_cpu_seconds
lazy from distlearn.data import layout
lazy from distlearn.data.dataset import BlockedDataset
lazy from distlearn.engine.engine import ROW_COUNT, Engine
lazy from distlearn.engine.reduction import Reduction
lazy from distlearn.feature_learning import soap
lazy from distlearn.feature_learning.embedding import MIN_EPOCHS
lazy from distlearn.feature_learning.training import Schedule, Trainer

CLUSTER_REPLICA_COUNT, CLUSTER_ROUND_COUNT = 16, 8


class RoundCosts(NamedTuple):
    """In CPU seconds."""

    row: float  # a replica's step, with its encoding
    read: float  # of one row from Parquet
    update: float  # the driver's, per round
    dispatch: float  # the scheduler's and the driver's, per replica and round


class _RoundCaptured(Exception):
    """Ends a fit. Its arguments are the trainer, its progress and the first shard."""


def measure_training_costs(runner: Runner) -> Iterator[Row]:
    for table in load_tables(runner, "flights_3m"):
        yield from _measure_table_costs(table)


def _measure_table_costs(table: Table) -> Iterator[Row]:
    trainer, progress, shard = _capture_round(table)
    calls = []

    def run_replica(reduction: Reduction, *arguments: Any) -> Any:
        calls.append(lambda: reduction.map_block(shard, *arguments))
        return calls[0]()

    state = progress.optimizer
    step_count = (
        trainer._run_round(progress, run_replica, trainer.model).optimizer.step - state.step
    )
    row_count = shard.row_count * step_count / trainer.schedule.window_steps
    update, rows = calls[0](), trainer.source.engine.rows
    counters = _measure_cluster_round(state, update)
    serial_seconds = (counters["Driver, CPU ms"] + counters["Scheduler, CPU ms"]) / 1e3
    costs = RoundCosts(
        measure_cpu_seconds(calls[0]) / row_count,
        measure_cpu_seconds(Engine(rows, reused=False).reduce, ROW_COUNT) / rows.row_count,
        measure_cpu_seconds(trainer._run_round, progress, lambda *_: update, trainer.model),
        serial_seconds / CLUSTER_REPLICA_COUNT,
    )
    architecture = trainer.model.architecture
    # Each weight is in three products, except that the values need no gradient.
    value_weight_count = (trainer.model.encoder.value_count + 1) * architecture.widths[1]
    gflops = (6 * architecture.weight_count - 2 * value_weight_count) / costs.row / 1e9
    gemm_gflops = measure_gemm_gflops("float32")
    sent, returned = (f"{len(pickle.dumps(each)) / 1e6:.2f} MB" for each in (state, update))
    figures = {
        "Layer widths": ", ".join(map(str, architecture.widths)),
        "A replica's round": f"{step_count} steps of {row_count / step_count:,.0f} rows",
        "A step, per row": f"{costs.row * 1e6:.2f} µs",
        "Its layers' products": f"{gflops:.1f} GFLOP/s, {gflops / gemm_gflops:.0%} of `sgemm`",
        "Reading a row": f"{costs.read * 1e6:.2f} µs",
        "The driver's update, per round": format_seconds(costs.update),
        "Sent to a replica, and returned": f"{sent}, {returned}",
        f"A cluster round of {CLUSTER_REPLICA_COUNT} replicas that take no steps": (
            f"{counters['Wall, ms']:.0f} ms"
        ),
        "Dispatch by the driver and the scheduler, per replica": format_seconds(costs.dispatch),
    }
    for name, value in figures.items():
        yield Row(f"The costs of training on {table.name}", {"Cost": name, "Measured": value})
    yield from _project_training_time(table.name, trainer, costs)


def _capture_round(table: Table) -> tuple:
    """Fit until the final network's rounds have their full length."""
    run_round = Trainer._run_round

    def intercept_round(trainer: Trainer, progress: Any, reduce: Any, model: Any) -> Any:
        first_step = min(2 * trainer.schedule.round_steps, trainer.schedule.step_count // 2)
        if trainer.plan.stage != "network" or progress.optimizer.step < first_step:
            return run_round(trainer, progress, reduce, model)
        shard = reduce(Reduction("first_shard/1", lambda shard: shard, lambda first, _: first))
        raise _RoundCaptured(trainer, progress, shard)

    try:
        with mock.patch.object(Trainer, "_run_round", intercept_round):
            make_distlearn(table).fit(*split_target(dl.read_table(table.path)))
    except _RoundCaptured as captured:
        return captured.args
    raise ValueError(f"{table.name} has too few rows to train a network.")


def _measure_cluster_round(state: Any, update: Any) -> dict[str, float]:
    """Return the `COUNTERS` of a round that sends `state` and sums copies of `update`."""
    reduction = Reduction("updates/1", lambda block, state, update: update, soap.add_updates)
    with (
        mock.patch.object(layout, "MAX_BLOCK_ROWS", 1),
        start_cluster_process() as client,
        Engine(BlockedDataset(da.ones((CLUSTER_REPLICA_COUNT, 1), chunks=1))) as engine,
    ):
        arguments = state, engine.broadcast_value(update)
        engine.reduce(reduction, *arguments)
        before = read_counters(client)
        for _ in range(CLUSTER_ROUND_COUNT):
            engine.reduce(reduction, *arguments)
        counters = (read_counters(client) - before) / CLUSTER_ROUND_COUNT
    return dict(zip(COUNTERS, counters, strict=True))


def _project_training_time(name: str, trainer: Trainer, costs: RoundCosts) -> Iterator[Row]:
    """The same network on the schedule of a billion streamed rows. No two terms overlap."""
    row_bytes = trainer.source.engine.rows.row_bytes
    block_count = -(-BILLION // layout.select_block_row_count(BILLION, row_bytes))
    rows = SimpleNamespace(row_count=BILLION, row_bytes=row_bytes, block_count=block_count)
    source = SimpleNamespace(row_count=BILLION, engine=SimpleNamespace(rows=rows))
    schedule = Schedule.from_plan(trainer.plan._replace(epoch_count=MIN_EPOCHS), source)
    step = round_count = 0
    while step < schedule.step_count:
        step, round_count = schedule.find_round_end(step), round_count + 1
    replica_count, visit_count = schedule.layout.shard_count, BILLION * MIN_EPOCHS
    shards_per_pass = schedule.layout.set_count * schedule.layout.shards_per_read
    read_count = schedule.layout.window_count * replica_count // shards_per_pass
    title = (
        f"A projection, not run: a billion rows like {name}, in {round_count} rounds of "
        f"{replica_count} replicas, with {read_count} reads of each block"
    )
    for worker_count in (8, 32, 128, 512):
        terms = {
            "Steps": visit_count * costs.row / min(worker_count, replica_count),
            "Reading": visit_count * read_count * costs.read / worker_count,
            "Dispatch": round_count * replica_count * costs.dispatch,
            "Driver's updates": round_count * costs.update,
        }
        cells = {"Worker threads": str(worker_count)}
        cells |= {term: f"{seconds:,.0f} s" for term, seconds in terms.items()}
        cells |= {"Total": f"{sum(terms.values()):,.0f} s", "Largest": max(terms, key=terms.get)}
        yield Row(title, cells)
