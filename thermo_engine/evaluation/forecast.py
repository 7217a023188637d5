"""What an experiment will cost, from the model's shape alone."""

import math
from dataclasses import dataclass

from thermo_engine.checkpoint.weights import HEAD, tensor_shapes
from thermo_engine.evaluation.planning import Plan


@dataclass(frozen=True)
class Forecast:
    """What `eval --dry-run` prints."""

    problems: int
    methods: list[str]
    traces: int
    traces_to_make: int
    most_tokens: int  # If every trace still to make ran to its limit.
    dtype: str  # That the bytes are counted in.
    weights_bytes: int
    kv_bytes_per_trace: int  # The longest that there can be, with its prompt: the least cache that will do.
    kv_bytes_per_problem: int  # For all of its traces to run at once.


def forecast(plan: Plan) -> Forecast:
    config, work = plan.checkpoint.config, plan.missing()
    dtype = plan.manifest.dtype or "bfloat16"  # What `auto` means is in the weights, which may not be here yet.
    size = 4 if dtype == "float32" else 2
    shapes = [shape for name, shape in tensor_shapes(config).items() if not (config.tied and name == HEAD)]
    per_trace = max(len(job.tokens) + job.max_tokens for jobs in plan.jobs.values() for job in jobs.values())
    per_trace *= 2 * config.layers * config.kv_heads * config.head_dim * size
    return Forecast(
        problems=len(plan.ids),
        methods=list(dict.fromkeys(slot.method for slot in plan.slots)),
        traces=len(plan.ids) * len(plan.slots),
        traces_to_make=sum(len(item.slots) for item in work),
        most_tokens=sum(len(item.slots) * item.job.max_tokens for item in work)
        - sum(len(tokens) for item in work for tokens in item.job.replies_so_far.values()),
        dtype=dtype,
        weights_bytes=size * sum(map(math.prod, shapes)),
        kv_bytes_per_trace=per_trace,
        kv_bytes_per_problem=per_trace * len(plan.slots),
    )
