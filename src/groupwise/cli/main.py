"""The `groupwise` command line. Each command imports what it needs, so that help and a mistyped flag answer at once."""

import logging
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from groupwise.cli.audit import audit
from groupwise.cli.export import export
from groupwise.cli.report import report
from groupwise.errors import GroupwiseError, GroupwiseWarning, is_first_rank
from groupwise.redaction import printable, redacted
from groupwise.version import __version__

# Most errors are the same on every rank. When the first has said so and left, the launcher ends the others.
_SECONDS_FOR_THE_FIRST_RANK = 10
_WITH_KEYS_AS_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def groupwise(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train language models with the GRPO family of reinforcement learning."""


@app.command(context_settings=_WITH_KEYS_AS_FLAGS)
def train(
    context: typer.Context,
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.")],
    processes: Annotated[int | None, typer.Option(min=1, help="Ranks on this machine, one for each GPU.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Show one batch and the run's cost. Train nothing.")] = False,
) -> None:
    """Train as RECIPE says, or continue its run, and save the model. Any key can follow as a flag: --steps 10."""
    if processes is not None:
        from groupwise.cli.launch import launch

        launch(processes, ["train", str(recipe), *context.args, *["--check"] * check])

    from groupwise.cli.launch import end_with_the_launcher, keep_nccl_on_loopback
    from groupwise.cli.recipe import chosen_folder, read_recipe
    from groupwise.cli.runs import compare_with_the_original, run_name, started
    from groupwise.cli.train import train_between_evaluations
    from groupwise.trainer.internal import Internals

    end_with_the_launcher()
    arguments = read_recipe(recipe, context.args)
    if check:  # it should answer at once
        arguments["config"] = replace(arguments["config"], torch_compile=False)
    keep_nccl_on_loopback(arguments["config"].vllm_server_base_url)
    name = run_name(recipe) if chosen_folder(recipe, context.args) is None else None
    with started(arguments, name) as trainer, Internals(trainer).worker.backend.running():
        compare_with_the_original(recipe, trainer)
        if check:
            from groupwise.cli.check import show_check

            show_check(trainer)
        else:
            train_between_evaluations(trainer)


@app.command(context_settings=_WITH_KEYS_AS_FLAGS)
def plan(
    context: typer.Context,
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.")],
    gpu_memory: Annotated[
        float | None,
        typer.Option("--gpu-memory", "--gpu_memory", help="One GPU's memory in GB. Default: this machine's device."),
    ] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="Ranks, one for each GPU that trains.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Estimate whether RECIPE fits a GPU and how its memory divides. Any key can follow as a flag: --engine vllm."""
    from groupwise.cli.plan import show_plan

    show_plan(recipe, context.args, gpu_memory, processes, as_json)


@app.command("eval", context_settings=_WITH_KEYS_AS_FLAGS)
def evaluate(
    context: typer.Context,
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.")],
    against: Annotated[str | None, typer.Option(help="A second model, to compare on the same prompts.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
) -> None:
    """Score a model on RECIPE's held-out data.

    Keys can follow as flags: --model, --data, --samples, --temperature, --threshold, --success_reward, --vote.
    """
    from groupwise.cli.evaluate import show_evaluation
    from groupwise.cli.evaluation_recipe import read_evaluation

    show_evaluation(read_evaluation(recipe, context.args), against, as_json)


@app.command()
def demo(
    steps: Annotated[int | None, typer.Option(help="Optimizer steps, in place of the demo's own number.")] = None,
    seed: Annotated[int, typer.Option(help="Picks the training prompts and the samples.")] = 0,
    output_dir: Annotated[Path | None, typer.Option(help="The run folder. Default: a new one in runs/.")] = None,
) -> None:
    """Teach SmolLM2-135M-Instruct to answer questions about orders, in one to five minutes on two cores."""
    from groupwise.cli.demo import run_demo

    run_demo(steps, seed, output_dir)


app.command()(export)
app.command()(report)
app.command()(audit)


def main() -> None:
    """Runs the command line, and prints groupwise's errors and warnings as plain messages without a traceback."""
    show_warning = warnings.showwarning

    def show_ours_plainly(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, GroupwiseWarning):
            print(f"Warning: {message}", file=sys.stderr)
        else:
            show_warning(message, category, *where, **more)

    warnings.showwarning = show_ours_plainly
    # If torchao is installed, transformers imports it, and it warns of GPU kernels that the run does not use.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        app(prog_name="groupwise")
    except (GroupwiseError, OSError) as error:
        if not is_first_rank():
            time.sleep(_SECONDS_FOR_THE_FIRST_RANK)
        print(f"Error: {printable(redacted(str(error)))}", file=sys.stderr)
        sys.exit(2)
