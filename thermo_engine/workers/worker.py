"""The Ray actor: one engine, which runs whole prompts."""

import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from thermo_engine.api.job import Job
from thermo_engine.api.results import Result
from thermo_engine.workers.recipe import Place, Recipe

if TYPE_CHECKING:
    from thermo_engine.api.engine import Engine


class Profile(NamedTuple):
    settings: dict[str, Any]
    pages: int
    page_size: int
    page_bytes: int
    most_traces: int


class Worker:
    """Its calls run on several threads, and so share the engine's batch."""

    def __init__(self, recipe: Recipe, place: Place) -> None:
        self._recipe, self._place = recipe, place
        self._opening = threading.Lock()
        self._engine: Engine | None = None

    def profile(self) -> Profile:
        engine = self._opened()
        pool = engine._pool
        return Profile(engine._settings, pool.capacity, pool.page_size, engine._page_bytes, engine._loop.most_traces)

    def run(self, job: Job) -> Result:
        with self._opened()._run([job]) as stream:
            return next(event for event in stream if isinstance(event, Result))

    def _opened(self) -> "Engine":
        """Not in the constructor, whose errors Ray reports only as the actor's death."""
        with self._opening:
            self._engine = self._engine or self._recipe.open(self._place)
            return self._engine
