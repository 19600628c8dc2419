"""`groupwise eval`: a model's held-out figures, alone or beside another's."""

import gc
import json
from dataclasses import asdict, replace
from typing import Any

from rich.console import Console
from rich.table import Table

from groupwise.evaluation.metrics import Difference, HeldOut
from groupwise.model.loading import ModelSource
from groupwise.redaction import printable
from groupwise.reporting.records import plain
from groupwise.trainer.internal import Internals
from groupwise.trainer.trainer import Trainer


def show_evaluation(arguments: dict[str, Any], against: str | None, as_json: bool) -> None:
    """Evaluates and prints. `arguments` are a Trainer's, with `evaluate` among them."""
    if against:  # a mistyped name must not cost the first model's evaluation
        config, tokenizer = arguments["config"], arguments.get("tokenizer")
        ModelSource(against, tokenizer, None, config.processor_kwargs, trust_remote_code=config.trust_remote_code)
    first, second = _measured(arguments), {}
    if against:
        gc.collect()  # one model in memory at a time
        second = _measured(arguments | {"model": against, "config": replace(arguments["config"], revision=None)})
    results = {}
    for name, (held_out, metrics) in first.items():
        result: dict[str, Any] = {"model": arguments["model"], "metrics": metrics}
        differences = held_out.minus(second[name][0]) if against else {}
        if against:
            result["against"] = {"model": against, "metrics": second[name][1]}
            result["difference"] = {figure: asdict(each) for figure, each in differences.items()}
        results[name] = result
        if not as_json:
            print(f"\nHeld-out set: {printable(name)}\n" * bool(name), end="", flush=True)
            _show([result, result["against"]] if against else [result], held_out, differences)
    if as_json:
        print(json.dumps(plain(results.get("", {"sets": results})), indent=2))


def _measured(arguments: dict[str, Any]) -> dict[str, tuple[HeldOut, dict[str, float]]]:
    run = Internals(Trainer(**arguments))
    with run.in_use():
        return run.scheduled_evaluations()


def _show(results: list[dict[str, Any]], held_out: HeldOut, differences: dict[str, Difference]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=200)
    labels = ["A", "B"] if len(results) > 1 else ["Model"]
    for label, result in zip(labels, results, strict=True):
        metrics = result["metrics"]
        console.print(
            f"{label}: {printable(result['model'])} ({metrics['prompts']:,} prompts x {held_out.samples}, "
            f"{metrics['completions/mean_length']:.1f} tokens on average, "
            f"{metrics['completions/clipped_ratio']:.0%} cut off"
            + f", {metrics['failed']:.0%} failed" * bool(metrics["failed"])
            + f", {metrics.get('episodes/failed', 0):,} failed episodes" * bool(metrics.get("episodes/failed"))
            + ")"
        )
    table = Table("", *labels, *(("A - B", "p") if differences else ()), box=None, pad_edge=False, padding=(0, 2))
    for name in held_out.by_prompt:
        form = ".3f" if name == "reward" else ".1%"
        cells = [_ranged(form, *(each["metrics"][name + end] for end in ("", "/low", "/high"))) for each in results]
        if change := differences.get(name):
            cells += [_ranged("+" + form, change.mean, change.low, change.high), f"{max(change.p, 0.0001):.4f}"]
        table.add_row(printable(name), *cells)
    console.print(table, "In brackets: 95% intervals over prompts.")
    for name, change in differences.items():
        if name == "reward" or name.endswith("pass@1"):
            better = f"{'A' if change.mean > 0 else 'B'} is better"
            console.print(f"On {printable(name)}, {better if change.p < 0.05 else 'the difference may be chance'}.")


def _ranged(form: str, value: float, low: float, high: float) -> str:
    """Formats a value with its interval, unless that has no width and so would claim certainty."""
    return f"{value:{form}}" + f" ({low:{form}} to {high:{form}})" * (low < high)
