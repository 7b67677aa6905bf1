"""A Dask dataframe or series as a lazy table."""

import math
from collections.abc import Callable
from typing import Any

lazy import dask
lazy import pandas as pd
lazy from dask.dataframe.utils import make_meta
lazy from dask.delayed import Delayed
lazy from dask.task_spec import Task, TaskRef

from distlearn.data.slicing import build_lazy_array
from distlearn.data.tables import LazyTable, Table
from distlearn.utils.reporting import build_task_label, build_task_name
from distlearn.utils.types import ArrayLike

# Dask expressions that keep the rows and their order.
COLUMN_SELECTION_STEPS = {"ArrowStringConversion", "Drop", "Projection"}


class DaskTable(LazyTable):
    def __init__(self, frame: Any) -> None:
        self.frame = frame
        self.example = Table(make_meta(frame))

    def build_partitions(self) -> ArrayLike:
        # Optimized separately, X and y would each get their own shuffle and row order.
        partitions = self._project_read().to_delayed(optimize_graph=False)
        tasks = [Task(None, Table, TaskRef(partition.key)) for partition in partitions]
        sizes, row_shape = [math.nan] * len(tasks), self.example.shape[1:]
        array = build_lazy_array("table", tasks, sizes, row_shape, self.dtype, partitions[:1])
        array.row_counts = [
            dask.delayed(len)(partition, dask_key_name=build_task_name("count-rows"))
            for partition in self._drop_columns() or partitions
        ]
        return array

    def _project_read(self) -> Any:
        """If the frame only selects columns of a source, return it as a read of those alone."""
        steps = {type(step).__name__ for step in self.frame.expr.walk() if step.dependencies()}
        return self.frame.simplify() if steps <= COLUMN_SELECTION_STEPS else self.frame

    def _drop_columns(self) -> list[Any] | None:
        """Return the partitions without the columns that do not affect their row counts.

        From Parquet, these read only the footers for a frame, and one column for a series.
        """
        frame = self.frame
        if len(frame.optimize().dask) > frame.npartitions:  # simplifying could change a shuffle
            return None
        simplified = (frame if self.is_series else frame[[]]).simplify()
        partitions = simplified.to_delayed(optimize_graph=False)
        return partitions if len(partitions) == frame.npartitions else None

    def map_partitions(
        self, function: Callable[[Table, str], Any], empty: Any, column_names: Any
    ) -> Any:
        meta = _attach_index(empty, make_meta(self.frame).index, column_names)
        # Dask renames this node. One from `build_constant` would keep its key, and break fusion.
        key = build_task_name("model")
        return self.frame.map_partitions(
            _map_partition,
            Delayed(key, {key: function}),
            column_names,
            meta=meta,
            token=build_task_label("map-rows"),
            enforce_metadata=False,
        )


def _map_partition(
    partition: Any, function: Callable[[Table, str], Any], column_names: Any, partition_info: Any
) -> Any:
    result = function(Table(partition), f"Partition {partition_info['number']} of X")
    return _attach_index(result, partition.index, column_names)


def _attach_index(values: Any, index: Any, column_names: Any) -> Any:
    if values.ndim == 1:
        return pd.Series(values, index, name="prediction", copy=False)
    return pd.DataFrame(values, index, column_names, copy=False)
