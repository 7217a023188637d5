"""`Engine`: a loaded model and the calls that users make on it."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Self

import numpy as np
import torch

from thermo_engine.api.capacity import Capacity
from thermo_engine.api.checks import whole_number
from thermo_engine.api.job import Job, Prompt, checked_token_ids, make_jobs, tau_maps
from thermo_engine.api.options import ATTENTION_TOP, MOST_ATTENTION_TOP, Options
from thermo_engine.api.progress import Progress
from thermo_engine.api.results import Result
from thermo_engine.api.setup import Setup
from thermo_engine.api.stream import Stream
from thermo_engine.api.sweeps import parse_taus
from thermo_engine.checkpoint import Checkpoint, open_checkpoint
from thermo_engine.engine.decoder import Decoder
from thermo_engine.engine.loop import Inbox, Loop
from thermo_engine.engine.request import LiveTrace, Request, Sampling
from thermo_engine.engine.runner import Runner, memory_advice
from thermo_engine.errors import InputError
from thermo_engine.kernels.choice import choose_backend
from thermo_engine.voting import Equivalence

MOST_PROMPTS = 1_000_000  # Of one call, so that an endless iterator is refused.


class Engine:
    """A model, ready to generate. Any number of threads may use it at once; they share one batch and one cache.

    `model` is a Hub id, an alias or a folder. The other arguments, and the options of each call, mirror the flags of
    `thermo-engine generate`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Checkpoint,
        *,
        revision: str | None = None,
        device: str | torch.device = "auto",
        backend: str = "auto",
        dtype: str | torch.dtype = "auto",
        kv_cache: str | int | None = None,
        threads: int | None = None,
        random_weights: bool = False,
    ) -> None:
        setup = Setup(device=str(device), backend=backend, dtype=str(dtype), kv_cache=kv_cache, threads=threads)
        choice = choose_backend(backend, setup.device, setup.threads)
        if not isinstance(model, Checkpoint):
            model = open_checkpoint(model, revision=revision, random_weights=random_weights)
        if (dtype := setup.dtype) == "auto":  # Weights are never rounded unasked.
            dtype = "bfloat16" if model.weights.dtype == torch.bfloat16 else "float32"
        with memory_advice(), torch.inference_mode(False):  # The loop's thread writes to what is made here.
            kernels = choice.open(getattr(torch, dtype), model.config)
            runner = Runner(Decoder(model.config, model.weights, kernels), setup.cache_bytes)

        self._checkpoint = model
        self._settings = {"model": model.name, "revision": model.revision, "random_weights": model.random_weights}
        self._settings |= {"device": str(runner.backend.device), "backend": runner.backend.name, "dtype": dtype}
        self._pool = runner.pool
        self._loop = Loop(runner)
        self._capacity = Capacity(
            runner.pool.capacity, runner.pool.page_size, runner.page_bytes, self._loop.most_traces
        )
        self._equivalences: dict[str, Equivalence] = {}
        self._close = weakref.finalize(self, _release, self._loop, self._equivalences)

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Samples every variant of one prompt in one batch, and votes.

        A prompt is text, a list of chat messages or a list of token ids. `tau` goes by rank: a number is one variant,
        one dimension is a sweep, two are one [layers, heads] map, and three are a sweep of maps.
        """
        return self.generate_many([prompt], **options)[0]

    def generate_many(self, prompts: Iterable[Prompt] | Mapping[str, Prompt], **options: Any) -> list[Result]:
        """Like `generate` for each prompt, with the batch kept full. A mapping gives the results their ids."""
        with self.stream_many(prompts, **options) as stream:
            return stream._results()

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Like `generate`, but yields each `Piece` of each trace as it is made, and then the `Result`."""
        return self.stream_many([prompt], **options)

    def stream_many(self, prompts: Iterable[Prompt] | Mapping[str, Prompt], **options: Any) -> Stream:
        """Like `generate_many`, but yields pieces too. Every prompt is checked before any starts."""
        if isinstance(prompts, str):
            raise InputError("give a list of prompts, or pass one prompt to generate or stream")
        pairs = list(islice(prompts.items() if isinstance(prompts, Mapping) else enumerate(prompts), MOST_PROMPTS + 1))
        if len(pairs) > MOST_PROMPTS:
            raise InputError(f"one call takes at most {MOST_PROMPTS:,} prompts; make several")
        if len(by_id := {str(id): prompt for id, prompt in pairs}) < len(pairs):
            raise InputError("two prompts have ids that are the same as text; give each its own")
        return self._run(make_jobs(self._checkpoint, by_id, Options.from_keywords(options)))

    def logits(self, token_ids: Sequence[int], tau: Any = 1.0, start: int = 0) -> torch.Tensor:
        """float32 [len, vocab], with one τ or one map applied from position `start`."""
        tokens = self._readable(token_ids)
        logits = np.empty((len(tokens), self._checkpoint.config.vocab), np.float32)

        def keep(first: int, rows: torch.Tensor, _: None) -> None:
            logits[first : first + len(rows)] = rows.cpu().numpy()

        self._read(tokens, tau, start, keep)
        return torch.from_numpy(logits)

    def entropies(
        self, token_ids: Sequence[int], tau: Any = 1.0, start: int = 0, top: int = ATTENTION_TOP
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each query's decoding entropy [len], and attention entropy [len, layers, heads] over its `top` weights.

        Like a row of `logits`, row i belongs to the prediction of token i + 1. Both are float32, in nats.
        """
        config, top = self._checkpoint.config, whole_number(top, "--attention-top", 1, MOST_ATTENTION_TOP)
        tokens = self._readable(token_ids)
        decoding = np.empty(len(tokens), np.float32)
        attention = np.empty((len(tokens), config.layers, config.heads), np.float32)

        def keep(first: int, logits: torch.Tensor, entropy: torch.Tensor) -> None:
            logprobs = logits.log_softmax(-1)
            decoding[first : first + len(logits)] = -logprobs.exp().mul_(logprobs).sum(-1).cpu().numpy()
            attention[first : first + len(logits)] = entropy.cpu().numpy()

        self._read(tokens, tau, start, keep, top)
        return torch.from_numpy(decoding), torch.from_numpy(attention)

    def close(self) -> None:
        """Frees the weights and the cache. Calls that are still running raise `ThermoError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "Engine({model!r}, device={device!r}, backend={backend!r}, dtype={dtype!r})".format(**self._settings)

    def _run(self, jobs: list[Job]) -> Stream:
        self._check_fits(max((len(job.tokens) for job in jobs), default=0))
        return Stream(self._loop, jobs, self._begin, self._settings)

    def _readable(self, token_ids: Sequence[int]) -> list[int]:
        tokens = checked_token_ids(token_ids, self._checkpoint.config)
        self._check_fits(len(tokens))
        return tokens

    def _read(
        self, tokens: list[int], tau: Any, start: int, reader: Callable[[int, Any, Any], None], attention_top: int = 0
    ) -> None:
        maps = tau_maps(parse_taus(tau), self._checkpoint.config)
        if len(maps) != 1:
            raise InputError(f"--tau must be one number or one [layers, heads] map here, not a sweep of {len(maps)}")
        inbox = Inbox()
        request = Request(
            tokens,
            whole_number(start, "start", 0),
            1,
            Sampling(attention_top=attention_top),
            caller=inbox,
            reader=reader,
        )
        trace = LiveTrace(request, maps[0])
        try:
            self._loop.submit({trace: None}, inbox)
            if isinstance(mail := inbox.get(), BaseException):
                raise mail
        except KeyboardInterrupt:
            self._loop.cancel([trace])
            raise

    def _begin(self, job: Job) -> Progress:
        task = job.options.task
        equivalence = self._equivalences.get(task) or self._equivalences.setdefault(task, Equivalence(task))
        return Progress(job, self._checkpoint, self._capacity.tokens, equivalence)

    def _check_fits(self, tokens: int) -> None:
        if tokens > self._capacity.tokens:
            raise InputError(
                f"a prompt has {tokens:,} tokens, and the KV cache holds {self._capacity.tokens:,}; "
                f"it needs --kv-cache {self._capacity.size_for(tokens)}, and more for the reply"
            )


def _release(loop: Loop, equivalences: dict[str, Equivalence]) -> None:
    loop.close()
    for equivalence in equivalences.values():
        equivalence.close()
