"""`groupwise train --check`: what one batch looks like, and what the whole run would cost."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import groupby, pairwise
from typing import Any

from rich.console import Console
from rich.text import Text

from groupwise.redaction import printable
from groupwise.trainer.internal import DryRun, Internals
from groupwise.trainer.trainer import Trainer

_ROWS_SHOWN = 4


def show_check(trainer: Trainer) -> None:
    result = Internals(trainer).dry_run()
    console = Console(
        markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not Internals(trainer).ranks.leads
    )
    for line in (*_group(result, trainer.tokenizer), "", *_batch(result), *_cost(result, trainer)):
        console.print(line)
    console.print("Nothing was trained or saved.")


def _group(result: DryRun, tokenizer: Any) -> Iterator[Text | str]:
    """Yields the lines that show one of this rank's groups: the first with a signal, if any has one."""
    batch, examples = result.batch, result.collected.examples
    if not examples:
        return
    chosen = batch.group_ids[next(iter(_rows_with_signal(result)), 0)]
    rows = [row for row, group in enumerate(batch.group_ids) if group == chosen]
    rows.sort(key=lambda row: -float(batch.advantages[row].sum()))

    def marked(row: int, places: range) -> Text:
        line, trained = Text("  "), set(examples[row].trained if batch.mask[row].any() else ())
        for is_trained, run in groupby(places, trained.__contains__):
            words = printable(tokenizer.decode([examples[row].token_ids[place] for place in run]))
            line.append(*((f"[[{words}]]", "bold green") if is_trained else (words,)))
        return line

    yield f"\nA prompt as the model sees it ({examples[rows[0]].prompt_length:,} tokens):"
    yield marked(rows[0], range(examples[rows[0]].prompt_length))
    shown = rows if len(rows) <= _ROWS_SHOWN else rows[: _ROWS_SHOWN // 2] + rows[-_ROWS_SHOWN // 2 :]
    yield f"\n{len(shown)} of its {len(rows)} completions, best first, with the trained tokens in [[double brackets]]:"
    for row in shown:
        scores = {name: each for name, each in result.collected.scores.by_reward.items() if _has_metrics(name, batch)}
        about = [f"{name} {'none' if values[row] is None else f'{values[row]:.3g}'}" for name, values in scores.items()]
        about.append(f"advantage {float(batch.advantages[row].flatten()[0]):+.2f}")
        about += ["cut off" if batch.mask[row].any() else "cut off and masked"] * examples[row].truncated
        bounds = (examples[row].prompt_length, *examples[row].starts, len(examples[row].token_ids))
        for number, (start, stop) in enumerate(pairwise(bounds), 1):
            yield from [Text(f"  Branch {number}, with its own context:", "dim")] * (number > 1)
            yield marked(row, range(start, stop))
        yield Text(f"    {printable(', '.join(about))}", "dim")


def _batch(result: DryRun) -> Iterator[str]:
    batch, metrics, collected = result.batch, result.batch.metrics, result.collected
    for name in (name for name in collected.scores.by_reward if _has_metrics(name, batch)):
        mean, deviation = (metrics[f"rewards/{name}/{figure}"] for figure in ("mean", "std"))
        yield f"Reward {printable(name)}: mean {mean:.3g}, deviation {deviation:.3g}"
    if "episodes/branching_calls" in metrics:
        calls, branching = metrics["episodes/mean_turns"] * len(batch), metrics["episodes/branching_calls"]
        yield f"Calls: {calls:,.0f}, of which {branching:,} started a later branch"
        yield f"Failed episodes: {metrics['episodes/failed']:,}"
    if result.teacher_divergence is not None:
        yield f"Divergence from the teacher: {result.teacher_divergence:.3g} a token"
    cut = batch.share.sum(sum(example.truncated for example in collected.examples))
    tokens, group_ids = batch.share.sum(int(batch.mask.sum())), batch.group_ids
    yield f"Tokens: {tokens:,} trained in {len(batch):,} completions, of which {cut:,} were cut off"
    useful = batch.share.sum(len({group_ids[row] for row in _rows_with_signal(result)}))
    groups = len(set(batch.share.group_ids))
    yield f"Signal: {useful} of {groups} groups ({useful / groups:.0%})"
    if not tokens:
        yield "  Every completion is masked. Raise max_new_tokens, or set mask_truncated_completions to False."
    elif not useful:
        yield "  This batch teaches nothing. Raise group_size or temperature, or use a reward with partial credit."


def _cost(result: DryRun, trainer: Trainer) -> Iterator[str]:
    times = dict.fromkeys(str(timedelta(seconds=round(seconds))) for seconds in result.seconds)
    given = "if completions stay this long, without torch.compile"
    yield f"Time: about {' to '.join(times)} for {result.steps_left:,} steps, {given}"
    yield f"Memory: about {result.peak_bytes / 2**30:.1f} GiB on {trainer.model.device}"


def _has_metrics(reward: str, batch: Any) -> bool:
    return f"rewards/{reward}/mean" in batch.metrics


def _rows_with_signal(result: DryRun) -> list[int]:
    batch, has_a_teacher = result.batch, result.teacher_divergence is not None
    return [row for row in batch.live(batch.own_rows) if has_a_teacher or batch.advantages[row].any()]
