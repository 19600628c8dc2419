"""Puts the runs, the chart library and the page's own files into one file."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Template

from groupwise.errors import GroupwiseError, optional_package
from groupwise.reporting.diagnosis.faults import FAULTS, diagnose
from groupwise.reporting.records import plain
from groupwise.reporting.report.curves import curves_of, read_metrics
from groupwise.reporting.report.groups import packed, read_group
from groupwise.reporting.report.stored import StoredRun, names_of

_STATIC = files(__package__) / "static"
_SCRIPTS = ("text.js", "runs.js", "curves.js", "archive.js", "cards.js", "groups.js", "main.js")
_MARK = b'<meta name="generator" content="groupwise report">'


def write_report(folders: Sequence[Path], output: Path) -> None:
    """Writes the HTML report of these runs. Groups are streamed in chunks, so a run need not fit in memory."""
    folders = list({folder.resolve(): folder for folder in folders}.values())
    runs = [StoredRun(folder) for folder in folders]
    _check_replaceable(output)
    scripts = [optional_package("plotly.offline", "report").get_plotlyjs(), *map(_static, _SCRIPTS)]
    shown = [_overview(run, name) for run, name in zip(runs, names_of(folders), strict=True)]

    def chunks() -> Iterator[tuple[str, str]]:
        for number, (run, overview) in enumerate(zip(runs, shown, strict=True)):
            groups = run.records("rollouts.jsonl", read_group)
            yield from ((f"{number}-{n}", chunk) for n, chunk in enumerate(packed(groups, overview["groups"])))

    page = Template(_static("page.html"), autoescape=True).generate(
        title=", ".join(each["name"] for each in shown),
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        style=_static("page.css"),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts],
        chunks=chunks(),
        # Called after the chunks, which fill the index. Without a "<", no text can end its element.
        data=lambda: json.dumps(plain(shown), separators=(",", ":")).replace("<", "\\u003c"),
    )
    unfinished = output.with_name(f".writing-{output.name}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines(page)
        unfinished.replace(output)
    except OSError as error:
        raise GroupwiseError(f"Cannot make {output}: {error}. Name another file with --output.") from error
    finally:
        if unfinished.exists():
            unfinished.unlink()


def _overview(run: StoredRun, name: str) -> dict[str, Any]:
    history = list(run.records("metrics.jsonl", read_metrics))
    try:
        findings = diagnose(history, run.recipe)
    except (LookupError, TypeError) as error:
        raise run.damaged() from error
    return {
        "name": name,
        "recipe": run.recipe,
        "versions": run.versions,
        "findings": [
            asdict(each) | {"title": FAULTS[each.fault].title, "metric": FAULTS[each.fault].metric} for each in findings
        ],
        "curves": curves_of(history),
        "groups": [],
        "unreadable": run.unreadable,
    }


def _check_replaceable(output: Path) -> None:
    if output.is_file():
        with output.open("rb") as file:
            if _MARK in file.read(1000):
                return
    if output.exists():
        raise GroupwiseError(f"{output} exists and is not a report, so it was left alone. Name a file with --output.")


def _static(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")
