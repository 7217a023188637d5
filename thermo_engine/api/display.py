"""What a Python user sees: a result in a notebook, and a progress bar."""

from collections import Counter
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from thermo_engine.api.job import Job
    from thermo_engine.api.results import Piece, Result, Trace

_MAX_ROWS = 200  # A notebook stores what it shows, and a real sweep has two million tokens.
_MAX_CHARACTERS = 1200
# These class names keep a notebook from typesetting a model's dollar signs as mathematics.
_PLAIN = 'class="tex2jax_ignore mathjax_ignore"'


def result_html(result: "Result") -> str:
    """The vote, and a row for each trace that opens to its text."""
    heading = f"<b>No vote</b> on {len(result.traces):,} traces"
    if vote := result.vote:
        tally = ", ".join(f"{_text(pool.answer, 60)} ({pool.share:.0%})" for pool in vote.tally[:5])
        heading = f"<b>Answer: {_text(vote.answer or 'none', 200)}</b><br>{escape(vote.reason)}<br>{tally}"
    headers = "".join(f"<th>{name}</th>" for name in ("τ", "temperature", "sample", "tokens", "ending", "answer", ""))
    rows = "".join(map(_trace_row, result.traces[:_MAX_ROWS]))
    more = f"<p>{len(result.traces) - _MAX_ROWS:,} more are in <code>traces</code>.</p>"
    settings = "{model} on {backend}, τ from {tau_from}, seed {seed}".format(**result.settings)
    return (
        f"<div {_PLAIN}><p>{heading}</p><table><thead><tr>{headers}</tr></thead><tbody>{rows}</tbody></table>"
        f"{more if result.traces[_MAX_ROWS:] else ''}<p><small>{escape(settings)}</small></p></div>"
    )


def _trace_row(trace: "Trace") -> str:
    tau = f"{trace.tau:g}" if trace.tau_map is None else f"map, mean {trace.tau:.4g}"
    cells = tau, f"{trace.temperature:g}", trace.sample, f"{len(trace.token_ids):,}", trace.finish_reason
    text = (
        f"<details><summary>{_text(' '.join(trace.text[:200].split()), 60)}</summary>"
        f'<pre style="white-space: pre-wrap">{_text(trace.text, _MAX_CHARACTERS)}</pre></details>'
    )
    plain = "".join(f"<td>{cell}</td>" for cell in (*cells, _text(trace.answer or "–", 60)))
    return f'<tr>{plain}<td style="text-align: left">{text}</td></tr>'


def _text(text: str, limit: int) -> str:
    """Escaped, and with its middle left out if it is longer than `limit`."""
    return escape(text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}")


def with_progress_bar(events: Iterable["Piece | Result"], jobs: list["Job"]) -> list["Result"]:
    """Collects the results. The bar counts traces, and shows the tokens so far, since one trace may take minutes."""
    from tqdm.auto import tqdm

    from thermo_engine.api.results import Result

    results, ended, tokens = [], Counter[str](), 0
    with tqdm(total=sum(job.options.traces for job in jobs), unit="trace", miniters=0) as bar:
        for event in events:
            if isinstance(event, Result):  # Early stop may have left some of its traces unlaunched.
                results.append(event)
                bar.update(len(event.traces) - ended.pop(event.id, 0))
            else:
                tokens += event.token_id is not None
                ended[event.id] += event.trace is not None
                bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                bar.update(event.trace is not None)
    return results
