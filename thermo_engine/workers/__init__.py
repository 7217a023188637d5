"""One engine on each of several devices, through Ray. It needs the `ray` extra, but only once workers are opened."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from thermo_engine.api.checks import whole_number
from thermo_engine.api.config import EngineConfig
from thermo_engine.checkpoint import Checkpoint
from thermo_engine.errors import InputError, needs_extra, option

if TYPE_CHECKING:
    from thermo_engine.api.client import EngineClient
    from thermo_engine.workers.pool import WorkerPool

_MAX_WORKERS = 1024


@contextlib.contextmanager
def open_engines(
    checkpoint: Checkpoint, config: EngineConfig, workers: int | None, ray_address: str | None
) -> Iterator["EngineClient | WorkerPool"]:
    """What a command runs its jobs on: an engine in this process, or `workers` of them."""
    if workers is None:
        if ray_address is not None:
            raise InputError(
                f"{option('ray_address')} needs {option('workers', 'N')}, the number of engines to start there"
            )
        from thermo_engine.api.client import EngineClient  # Imports torch, which takes seconds.

        with EngineClient(checkpoint, config) as engine:
            yield engine
        return

    workers = whole_number(workers, option("workers"), 1, _MAX_WORKERS)
    with needs_extra("ray", option("workers")):
        from thermo_engine.workers.cluster import WorkerConfig, connected
        from thermo_engine.workers.pool import WorkerPool
    worker_config = WorkerConfig.of(checkpoint, config)
    with (
        connected(ray_address, workers, worker_config) as resources,
        contextlib.closing(WorkerPool(workers, worker_config, resources)) as pool,
    ):
        yield pool
