"""One engine on each of several devices, through Ray. It needs the `ray` extra, but only once workers are opened."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from thermo_engine.api.checks import whole_number
from thermo_engine.api.setup import Setup
from thermo_engine.checkpoint import Checkpoint
from thermo_engine.errors import InputError
from thermo_engine.extras import needs_extra
from thermo_engine.workers.recipe import Recipe

if TYPE_CHECKING:
    from thermo_engine.api.host import Host
    from thermo_engine.workers.pool import WorkerPool

_MOST_WORKERS = 1024


@contextlib.contextmanager
def open_engines(
    checkpoint: Checkpoint, setup: Setup, workers: int | None, ray_address: str | None
) -> Iterator["Host | WorkerPool"]:
    """What a command runs its jobs on: an engine in this process, or `workers` of them."""
    if workers is None:
        if ray_address is not None:
            raise InputError("--ray-address needs --workers N, the number of engines to start there")
        with setup.open_engine(checkpoint) as engine:
            yield engine
        return

    workers = whole_number(workers, "--workers", 1, _MOST_WORKERS)
    recipe = Recipe.of(checkpoint, setup)
    with needs_extra("ray", "--workers"):
        from thermo_engine.workers.cluster import connected
        from thermo_engine.workers.pool import WorkerPool
    with (
        connected(ray_address, workers, recipe) as place,
        contextlib.closing(WorkerPool(workers, recipe, place)) as pool,
    ):
        yield pool
