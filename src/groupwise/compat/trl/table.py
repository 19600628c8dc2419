"""`log_completions`: the latest completions, printed, written as Parquet, and sent to the trackers that take tables."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from groupwise.data.pictures import opened
from groupwise.redaction import printable
from groupwise.reporting.records import plain
from groupwise.types import Scores


class CompletionTable:
    def __init__(
        self, said: Sequence[tuple[Any, Any]], scores: Scores, advantages: list[float], pictures: list[Any]
    ) -> None:
        """`said` has each completion with its prompt, and `pictures` those of each prompt."""
        self._pictures = pictures
        self._columns: dict[str, list[Any]] = plain(
            {"prompt": [prompt for prompt, _ in said], "completion": [completion for _, completion in said]}
            | scores.by_reward
            | scores.extras
            | {"advantage": advantages}
        )

    def log(self, args: Any, step: int) -> None:
        columns = {"step": [step] * len(self._pictures)} | self._columns
        self._print(step, args.num_completions_to_print)
        (folder := Path(args.output_dir, "completions")).mkdir(parents=True, exist_ok=True)
        table = pyarrow.table({name: _array(values) for name, values in columns.items()})
        parquet.write_table(table, folder / f"completions_{step:05d}.parquet")
        for name in {"wandb", "trackio"}.intersection(map(str, args.report_to)):
            tracker = sys.modules.get(name)  # its callback has imported it
            if tracker is not None and getattr(tracker, "run", True) is not None:
                tracker.log({"completions": self._for(tracker, columns, args)})

    def _for(self, tracker: Any, columns: dict[str, list[Any]], args: Any) -> Any:
        if args.log_multimodal and any(self._pictures):
            images = [[tracker.Image(opened("A prompt", each)) for each in row] for row in self._pictures]
            columns = columns | {"image": images}
        rows = [list(row) for row in zip(*columns.values(), strict=True)]
        if args.log_unique_prompts:
            prompts = list(map(str, columns["prompt"]))
            rows = [row for place, row in enumerate(rows) if prompts.index(prompts[place]) == place]
        return tracker.Table(columns=list(columns), data=rows)

    def _print(self, step: int, most: int | None) -> None:
        if rows := list(zip(*self._columns.values(), strict=True))[:most]:
            table = Table(*map(escape, self._columns), title=f"Step {step}", show_lines=True)
            for row in rows:
                table.add_row(*(Text("\n".join(map(printable, _shown(cell).split("\n")))) for cell in row))
            Console().print(table)


def _shown(cell: Any) -> str:
    if isinstance(cell, list) and all(isinstance(each, dict) and "role" in each for each in cell):
        return "\n".join(f"{each['role']}: {each.get('content') or ''}{each.get('tool_calls') or ''}" for each in cell)
    return f"{cell:.2f}" if isinstance(cell, float) else str(cell)


def _array(values: list[Any]) -> Any:
    """As text if Parquet has no one type for them, as with the arguments that a model gives its tools."""
    try:
        array = pyarrow.array(values)
        if "struct<>" not in str(array.type):
            return array
    except (pyarrow.ArrowException, OverflowError):
        pass
    return pyarrow.array(list(map(str, values)))
