"""`build`: wires a run, for Python, the command line and the TRL drop-in. The weights load after every check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

from groupwise.checkpoint.manager import CheckpointManager
from groupwise.checkpoint.state import Checkpointable
from groupwise.config import TrainConfig
from groupwise.data.feed import Feed
from groupwise.engine.vllm.client import VllmClient, key_in
from groupwise.engine.vllm.command import ROUTES_FLAG
from groupwise.engine.vllm.engine import NO_PICTURES, check_sampling
from groupwise.engine.vllm.server_info import ServerInfo, checked_server, rounding_gap
from groupwise.engine.vllm.teacher import TeacherServer
from groupwise.engine.vllm.weight_sync import WeightSync
from groupwise.errors import GroupwiseError
from groupwise.evaluation.sets import checksum_of, scheduled_sets, scoring_checksum
from groupwise.learner.learner import Learner
from groupwise.learner.optimizer import Optimizer, checked_maker
from groupwise.model.loading import ModelSource
from groupwise.model.policy import Policy
from groupwise.objective.objective import Objective
from groupwise.provenance.code import fingerprints
from groupwise.provenance.inputs import input_records
from groupwise.provenance.recipe import RecipeWriter
from groupwise.reporting.diagnosis.faults import HALF_PRECISION_GAP, Monitor
from groupwise.reporting.progress import Progress
from groupwise.reporting.run_folder import RECIPE
from groupwise.reporting.trackers import Trackers
from groupwise.rollout.backends import BuiltinBackend, VllmBackend
from groupwise.rollout.managed_vllm import ManagedVllmBackend, vllm_command
from groupwise.rollout.offline import OfflineData
from groupwise.rollout.online import OnlineData
from groupwise.rollout.task import Task
from groupwise.rollout.worker import RolloutWorker
from groupwise.runtime.distributed import Ranks
from groupwise.trainer import validate
from groupwise.trainer.continuation import Parent, refuse_the_parents_folder
from groupwise.trainer.held_out import ScheduledEvaluations
from groupwise.trainer.models import Models, loaded_models
from groupwise.trainer.placement import Placement, cannot_take_effect
from groupwise.trainer.resume import resume, seek_the_checkpoint, with_steps_for_epochs
from groupwise.trainer.run import Run
from groupwise.trainer.summary import describe, objective_lines, resolved_recipe
from groupwise.types import Metrics


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """What the TRL drop-in supplies in place of the usual parts."""

    device: torch.device | None = None
    models: Models | None = None  # of an earlier build, since a script may edit its config before it trains
    shows_pictures: bool | None = None  # for a build without data
    schedule: Any = None  # of an optimizer that is made already
    worker: Callable[..., RolloutWorker] = RolloutWorker
    monitor: Callable[[Mapping[str, Any], float | None], Monitor] = Monitor
    say: Callable[[list[str]], None] | None = None  # prints the notes of loading
    measures_every_row: bool = False
    server_folder: str | None = None  # where vLLM reads weights from


def build(
    task: Task,
    objective: Objective,
    config: TrainConfig,
    *,
    data: Any = None,
    conversations: Any = None,
    ref_model: ModelSource | None = None,
    teacher: ModelSource | TeacherServer | None = None,
    optimizer: Any = None,
    evaluate: Any = None,
    callbacks: Sequence[Callable[[Metrics], object]] = (),
    overrides: Overrides = Overrides(),
) -> Run:
    """Returns a run at its first step, at the newest checkpoint in `output_dir`, or at that of `resume_from`."""
    source, placement = task.source, Placement.of(task.source, config, overrides.device)
    make_optimizer = checked_maker(optimizer, config, placement.device)
    ranks = Ranks.joined(placement.device)
    validate.check_ranks(ranks, config)
    validate.check_precision(config, has_adapter=source.adapter_config is not None, is_quantised=source.is_quantised)

    recipe = resolved_recipe(task, data, conversations, ref_model, optimizer, objective, config)
    recipe |= {"teacher": teacher.name} if teacher else {}
    refuse_the_parents_folder(config)
    code = ranks.lead(partial(fingerprints, task)) if config.output_dir or config.resume_from else {}
    checkpoints = (
        CheckpointManager(config, recipe, code, ranks, evaluates=evaluate is not None) if config.output_dir else None
    )
    is_resumed = checkpoints is not None and checkpoints.resumed is not None
    parent = Parent.named_in(config, recipe, code, ranks) if config.resume_from and not is_resumed else None
    folder = Path(config.output_dir or "").expanduser().absolute()
    trackers = Trackers(config.report_to, folder, config.project, config.run_name or folder.name, recipe)
    if config.uses_vllm:
        check_sampling(config)
    command = vllm_command(config, placement.device, ranks) if config.starts_vllm else None
    client = _client(config) if config.uses_vllm and not command else None
    server = checked_server(client, source, config.longest_sequence) if client else None
    if server and config.replay_routing and not server.returns_routes:
        raise cannot_take_effect("replay_routing", f"the server was started without {ROUTES_FLAG}")
    rows = _rows(task, data, conversations, objective, config, ranks)
    sets = scheduled_sets(task, config, evaluate)
    for evaluation in sets.values() if config.uses_vllm else ():
        check_sampling(evaluation.settings)
    if config.uses_vllm and (overrides.shows_pictures or (isinstance(rows, Feed) and rows.shows_pictures)):
        raise GroupwiseError(NO_PICTURES)
    scoring = scoring_checksum(code, objective.reward_weights)
    held_out = {"checksum": checksum_of(sets), "scoring": scoring, "after": 0} if checkpoints and sets else None
    saved = seek_the_checkpoint(checkpoints, rows) if checkpoints else None
    as_given, stored = config, checkpoints.found if checkpoints and saved else None
    if parent is not None:
        parent.seek(rows)
        saved, stored = (
            parent.stored.saved | {"position": parent.position},
            parent.stored.run if parent.has_the_same_batches else None,
        )
    config = with_steps_for_epochs(config, rows, saved and saved["position"], stored and stored["recipe"]["config"])
    recipe["config"]["steps"] = config.steps
    validate.warn_of_a_long_warmup(config)
    if parent is not None:
        parent.check_length(config, has_epochs=as_given.epochs is not None)
        if checkpoints:
            checkpoints.run["parent"] = parent.record
    ancestry = parent.record if parent else checkpoints.run.get("parent") if checkpoints else None

    progress = Progress(config.steps, shown=config.progress and ranks.leads)
    shows_pictures = overrides.shows_pictures
    if shows_pictures is None:  # a loop without data may sample anything
        shows_pictures = rows.shows_pictures if isinstance(rows, Feed) else rows is None
    say, loading = overrides.say or progress.say, config
    if saved and "dtype" not in saved["start"] and config.dtype is None:
        loading = replace(config, dtype="float32")  # which it was stored in, and which its checksums are of
    samples = conversations is None or bool(sets)
    models = overrides.models or loaded_models(
        task, ref_model, placement, ranks, objective, loading, shows_pictures, say, samples=samples, teacher=teacher
    )
    parallel = models.parallel
    learner = Learner(
        parallel,
        models.reference if objective.beta > 0 else None,
        objective,
        Optimizer(parallel.model, config, make_optimizer, overrides.schedule, bf16=parallel.policy.bf16),
        config,
        models.budget,
        teacher=models.teacher,
        measures_every_row=overrides.measures_every_row,
    )
    backend: BuiltinBackend | VllmBackend = BuiltinBackend(
        task, parallel, models.limits, samples_ahead=config.max_staleness > 0
    )
    weights_folder = overrides.server_folder or config.output_dir
    if command is not None:
        tensors, cache = partial(_tensors_of, learner), models.plan.kv_cache_bytes
        backend = ManagedVllmBackend(task, parallel, config, command, weights_folder, tensors, cache, say)
    elif client and server:
        weights = WeightSync(client, server, parallel, source.tokenizer, weights_folder)
        backend = VllmBackend(task, parallel, weights, samples_ahead=config.max_staleness > 0)
    worker = overrides.worker(task, backend, ranks, config)
    watched = recipe | {"code_changes": checkpoints.run.get("code_changes", ()) if checkpoints else ()}

    run = Run(
        config,
        task,
        ranks,
        models,
        worker,
        OnlineData(worker, rows) if isinstance(rows, Feed) else rows,
        learner,
        ScheduledEvaluations(sets, config, checkpoints, scoring),
        checkpoints,
        Checkpointable(
            learner, config, rows, models.start, models.limits, keeps_reference=ref_model is None, held_out=held_out
        ),
        overrides.monitor(watched, _largest_gap(parallel.policy, server, config) if conversations is None else None),
        trackers,
        progress,
        callbacks,
        first_step=ancestry["step"] if ancestry else 0,
    )
    if config.progress:
        progress.say(describe(task, parallel.policy, rows, config, models.budget.tokens, models.limits, ranks.size))
        progress.say(objective_lines(objective, config, recipe.get("teacher"), bool(task.scorer.names)))
    if parent is not None:
        parent.start(run)
    elif saved:
        resume(run, saved)
    given = {"data": data, "conversations": conversations, "ref_model": ref_model, "optimizer": optimizer}
    given |= {
        "teacher": teacher,
        "evaluate": evaluate,
        "callbacks": callbacks,
        "resume_from": ancestry and "{path}:{step}".format(**ancestry),
    }
    ranks.lead(partial(_record_origins, run, rows, objective, as_given, given))
    return run


def _record_origins(
    run: Run, rows: Feed | OfflineData | None, objective: Objective, config: TrainConfig, given: Mapping[str, Any]
) -> None:
    """Gives the run folder the hashes of its inputs and a recipe that runs it again, and says what that lacks."""
    if run.checkpoints is None:
        return
    data = given["conversations"] if given["data"] is None else given["data"]
    inputs = input_records(run.task, given, data, rows, {**run.models.start, **run.checkpointable.start})
    (writer := RecipeWriter(inputs)).write(run.task, objective, config, given)
    run.checkpoints.run["inputs"], run.checkpoints.files = inputs, writer.files
    if writer.notes and not run.checkpoints.resumed:
        run.progress.say([f"Note: the folder's {RECIPE} cannot hold {'; '.join(writer.notes)}."])


def _rows(
    task: Task, data: Any, conversations: Any, objective: Objective, config: TrainConfig, ranks: Ranks
) -> Feed | OfflineData | None:
    """Opens and checks the training data, and tries the rewards on its first prompt."""
    if conversations is not None:
        return OfflineData(conversations, task, objective, config)
    if data is None and (task.episodes is None or task.episodes.environment is None):
        task.longest_prompt(config)
        return None
    feed = task.feed(repeat({}) if data is None else data, config, config.shuffle_dataset)
    if config.check_rewards and task.scorer.names:
        ranks.each(lambda: task.try_out(feed.first))
    return feed


def _tensors_of(learner: Learner) -> list[torch.Tensor]:
    """Returns the weights, gradients and optimizer state that a learner holds."""
    models = [
        policy.model
        for policy in (learner.parallel.policy, learner.reference, learner.teacher)
        if isinstance(policy, Policy)
    ]
    weights = [parameter for model in models for parameter in model.parameters()]
    return [*weights, *(each.grad for each in weights if each.grad is not None), *learner.optimizer.state_tensors()]


def _client(config: TrainConfig) -> VllmClient:
    assert config.vllm_server_base_url is not None
    key = key_in("vllm_api_key_env", config.vllm_api_key_env)
    return VllmClient(config.vllm_server_base_url, config.vllm_server_timeout, key)


def _largest_gap(policy: Policy, server: ServerInfo | None, config: TrainConfig) -> float | None:
    """Returns how far rounding can put the sampler's log-probs from the trainer's, or None if more is expected."""
    if config.max_staleness or (config.uses_vllm and config.biasing):  # a server's are after the filters
        return None
    return HALF_PRECISION_GAP if config.starts_vllm else rounding_gap(policy, server)  # vLLM halves an adapter
