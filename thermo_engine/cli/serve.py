"""`thermo-engine serve`: its flags, and the checks that come before a model is loaded."""

import signal
from typing import Annotated

import typer

from thermo_engine.api.checks import parse_size
from thermo_engine.api.config import EngineConfig
from thermo_engine.api.job import MAX_TOKENS, MAX_TOKENS_THINKING, make_jobs
from thermo_engine.api.options import Options
from thermo_engine.api.sweeps import parse_gains, parse_taus
from thermo_engine.cli import flags
from thermo_engine.cli.flags import SWEEP, flag
from thermo_engine.cli.terminal import print_warning, safe, stderr
from thermo_engine.errors import InputError, needs_extra
from thermo_engine.server.config import MAX_TOKENS_COMPLETION, ServerConfig

SERVER = "Server"
_MAX_TOKENS_DEFAULT = f"{MAX_TOKENS} in a chat, {MAX_TOKENS_THINKING} when thinking, {MAX_TOKENS_COMPLETION} otherwise"
# The flags that set a default for requests.
_DEFAULTS = """tau tau_from n temperature top_p max_tokens think thinking_budget task vote theta beta low early_stop
    early_stop_confidence speculate tau_until tau_gain tau_gate presence_penalty frequency_penalty min_tokens"""


@flags.with_engine_flags
def serve(
    context: typer.Context,
    host: Annotated[str, flag(SERVER, "The address to listen on; 0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, flag(SERVER, "0 takes any free port.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None,
        flag(SERVER, "Require this key on every route but /health and /metrics.", envvar="THERMO_ENGINE_API_KEY"),
    ] = None,
    served_model_name: Annotated[
        str | None, flag(SERVER, "The model's name in requests.", show_default="--model")
    ] = None,
    max_body: Annotated[str, flag(SERVER, "The largest request body.", metavar="SIZE")] = "4MiB",
    max_traces: Annotated[int, flag(SERVER, "The most traces that one request may ask for.", min=1)] = 256,
    max_requests: Annotated[int, flag(SERVER, "The most requests running or waiting; more get 429.", min=1)] = 256,
    model: flags.ModelFlag = flags.DEFAULT_MODEL,
    tau: Annotated[
        str | None,
        flag(
            SWEEP,
            "Attention temperature: a number, list, range or file, as for generate.",
            show_default=f"1, or {Options.tau} in a vote",
        ),
    ] = None,
    tau_from: flags.TauFromFlag = str(Options.tau_from),
    tau_until: flags.TauUntilFlag = None,
    tau_gain: flags.TauGainFlag = None,
    tau_gate: flags.TauGateFlag = None,
    n: Annotated[int, flag(SWEEP, "Samples of each variant in a vote.", "-n")] = Options.n,
    temperature: Annotated[float, flag(flags.SAMPLING, "The sampling temperature. 0 is greedy.")] = Options.temperature,
    top_p: flags.TopPFlag = Options.top_p,
    presence_penalty: flags.PresencePenaltyFlag = Options.presence_penalty,
    frequency_penalty: flags.FrequencyPenaltyFlag = Options.frequency_penalty,
    max_tokens: Annotated[
        int | None, flag(flags.SAMPLING, "The longest a trace may be.", show_default=_MAX_TOKENS_DEFAULT)
    ] = None,
    min_tokens: flags.MinTokensFlag = Options.min_tokens,
    think: flags.ThinkFlag = None,
    thinking_budget: flags.ThinkingBudgetFlag = None,
    task: flags.TaskFlag = Options.task,
    vote: flags.VoteFlag = "none",
    theta: flags.ThetaFlag = Options.theta,
    beta: flags.BetaFlag = Options.beta,
    low: flags.LowFlag = None,
    early_stop: flags.EarlyStopFlag = Options.early_stop,
    early_stop_confidence: flags.EarlyStopConfidenceFlag = Options.early_stop_confidence,
    speculate: flags.SpeculateFlag = Options.speculate,
) -> None:
    """Serve a model over OpenAI's HTTP API, with τ and a vote for each request.

    The sweep, sampling, prompt and voting flags are the defaults for requests that leave those fields out.
    """
    config = flags.given(EngineConfig, context)
    if api_key is not None and not api_key.strip():
        raise InputError("--api-key is empty; give a key, or leave it out")
    defaults = {name: context.params[name] for name in _DEFAULTS.split()}
    if tau is not None:  # Files are read once.
        defaults["tau"] = parse_taus(tau)
    if tau_gain is not None:
        defaults["tau_gain"] = parse_gains(tau_gain, parse_taus(tau or 1.0))
    server_config = ServerConfig(
        model_name=served_model_name or model,
        api_key=api_key,
        max_body=parse_size(max_body, "--max-body"),
        max_traces=max_traces,
        max_requests=max_requests,
        defaults=defaults,
    )
    plain = server_config.options({})
    for options in (
        (plain, server_config.options({"vote": "difficulty"})) if n != 1 or early_stop != "off" else (plain,)
    ):
        if options.traces > max_traces:
            raise InputError(f"--tau and -n ask for {options.traces:,} traces; raise --max-traces from {max_traces}")
    with needs_extra("serve", "serve"):
        from thermo_engine.server.app import Server, bind, is_loopback, url_of

    with bind(host, port) as listener:
        if api_key is None and not is_loopback(listener):
            print_warning(f"anyone who can reach {host} can use this server; set --api-key")
        checkpoint = config.open_checkpoint(model)
        if checkpoint.tokenizer.template:  # Defaults that this model cannot take would fail every request.
            make_jobs(checkpoint, {"0": "Hello"}, plain)
        with needs_extra("serve", "serve"):
            from thermo_engine.server.app import make_app
        from thermo_engine.api.client import EngineClient

        with EngineClient(checkpoint, config) as engine:
            about = "{backend}, {dtype}".format(**engine.settings)
            ready = safe(f"Serving {server_config.model_name} ({about}) at {url_of(listener)}/v1")
            signal.signal(signal.SIGTERM, lambda *_: _done())
            Server(make_app(engine, server_config), lambda: stderr.print(ready)).run([listener])


def _done() -> None:
    """uvicorn passes SIGTERM on once it has drained, and a drained server has not failed."""
    raise SystemExit(0)
