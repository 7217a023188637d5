"""What a run folder says about itself, and whether another command may add to it."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from thermo_engine.errors import InputError
from thermo_engine.evaluation.problems import GradedTask

FORMAT_VERSION = 1


class Slot(NamedTuple):
    """A trace's place within its problem."""

    method: str
    variant: int
    sample: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    model: str
    revision: str | None  # The Hub's commit, or a hash of a folder's files.
    random_weights: bool
    backend: str | None  # These two are known once an engine is open.
    dtype: str | None
    benchmark: str
    task: GradedTask
    data_source: str
    data_sha256: str
    settings: dict[str, Any]
    n: int  # These two are the largest asked for so far.
    limit: int
    methods: dict[str, list[dict[str, Any]]]  # Each one's variants.
    created_by: str

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["format_version"]) != FORMAT_VERSION:
                raise InputError(f"{path} has format version {version!r}, not {FORMAT_VERSION}; upgrade thermo-engine")
            manifest = cls(**{field.name: stored[field.name] for field in fields(cls)})
            manifest._check()
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is damaged, or not the manifest of a run: {cause}") from None
        return manifest

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode() + b"\n"

    @property
    def width(self) -> int:
        """A method's traces of one problem, for each unit of n."""
        return len(self.settings["ats_taus"])

    def slots(self, method: str, n: int) -> list[Slot]:
        variants = len(self.methods[method])
        samples = n * self.width // variants
        return [Slot(method, variant, sample) for variant in range(variants) for sample in range(samples)]

    def extended(self, wanted: "Manifest", folder: Path) -> "Manifest":
        """This run with what `wanted` adds. Refuses anything that would change a trace."""
        theirs = wanted._identity()
        differences = [
            f"{name} is {_shown(value)} there and {_shown(theirs.get(name))} here"
            for name, value in self._identity().items()
            if theirs.get(name) != value and not (name in ("backend", "dtype") and theirs[name] is None)
        ]
        if differences:
            raise InputError(
                f"{folder} holds a run with other settings: {'; '.join(differences)}. "
                "Repeat its settings to resume it, or give another --out"
            )
        added = {name: variants for name, variants in wanted.methods.items() if name not in self.methods}
        return replace(self, n=max(self.n, wanted.n), limit=max(self.limit, wanted.limit), methods=self.methods | added)

    def _check(self) -> None:
        if self.task not in get_args(GradedTask):
            raise ValueError(f"its task is {self.task!r}")
        if missing := {"seed", "tau_from", "max_tokens", "ats_taus"} - self.settings.keys():
            raise KeyError(min(missing))
        for method, variants in self.methods.items():
            usable = all(variant["tau"] > 0 and variant["temperature"] >= 0 for variant in variants)
            if not usable or len(variants) not in (1, self.width):
                raise ValueError(f"the variants of {method} are not those of a sweep")

    def _identity(self) -> dict[str, Any]:
        # A folder's hash stands for it, so that it may be moved or named by another path.
        in_folder = (self.revision or "").startswith("sha256:")
        return {
            "the model": f"a folder with {self.revision}" if in_folder else self.model,
            "its revision": None if in_folder else self.revision,
            "random_weights": self.random_weights,
            "backend": self.backend,
            "dtype": self.dtype,
            "task": self.task,
            "the hash of the problems, with their instruction,": self.data_sha256[:16],
            **self.settings,
        }


def _shown(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 72 else text[:71] + "…"
