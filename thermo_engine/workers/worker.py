"""The Ray actor: one engine, which runs whole prompts."""

import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from thermo_engine.api.config import Capacity
from thermo_engine.api.job import Job
from thermo_engine.api.results import Result
from thermo_engine.workers.config import WorkerConfig, WorkerResources

if TYPE_CHECKING:
    from thermo_engine.api.engine import EngineClient


class Profile(NamedTuple):
    """What a worker's engine turned out to be, once it had loaded."""

    settings: dict[str, Any]
    capacity: Capacity


class Worker:
    """Its calls run on several threads, and so share the engine's batch."""

    def __init__(self, recipe: WorkerConfig, place: WorkerResources) -> None:
        self._recipe, self._place = recipe, place
        self._opening = threading.Lock()
        self._engine: EngineClient | None = None

    def profile(self) -> Profile:
        engine = self._opened()
        return Profile(engine.settings, engine.capacity)

    def run(self, job: Job) -> Result:
        return self._opened().launcher([job]).results()[0]

    def _opened(self) -> "EngineClient":
        """Not in the constructor, whose errors Ray reports only as the actor's death."""
        with self._opening:
            self._engine = self._engine or self._recipe.open(self._place)
            return self._engine
