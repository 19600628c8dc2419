"""`build`: wires a run, for Python, the command line and the TRL drop-in. The weights load after every check."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

from groupwise.checkpoint.manager import CheckpointManager
from groupwise.checkpoint.state import Checkpointable
from groupwise.config import TrainConfig
from groupwise.data.feed import Feed
from groupwise.engine.vllm.client import VllmClient
from groupwise.engine.vllm.engine import check_sampling
from groupwise.engine.vllm.server_info import ServerInfo, checked_server, rounding_gap
from groupwise.engine.vllm.weight_sync import WeightSync
from groupwise.errors import GroupwiseError
from groupwise.evaluation.evaluation import Evaluation
from groupwise.learner.learner import Learner
from groupwise.learner.optimizer import Optimizer, checked_maker
from groupwise.model.loading import ModelSource
from groupwise.model.policy import Policy
from groupwise.objective.objective import Objective
from groupwise.reporting.diagnosis.faults import Monitor
from groupwise.reporting.progress import Progress
from groupwise.reporting.trackers import Trackers
from groupwise.rollout.backends import BuiltinBackend, VllmBackend
from groupwise.rollout.offline import OfflineData
from groupwise.rollout.online import OnlineData
from groupwise.rollout.task import Task
from groupwise.rollout.worker import RolloutWorker
from groupwise.runtime.device import pick_bf16, pick_device
from groupwise.runtime.distributed import Ranks
from groupwise.trainer import validate
from groupwise.trainer.models import Models, loaded_models
from groupwise.trainer.resume import resume, seek_the_checkpoint
from groupwise.trainer.run import Run
from groupwise.trainer.summary import describe, resolved_recipe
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
    optimizer: Any = None,
    evaluate: Any = None,
    callbacks: Sequence[Callable[[Metrics], object]] = (),
    overrides: Overrides = Overrides(),
) -> Run:
    """Returns a run at its first step, or at the newest checkpoint in `config.output_dir`."""
    make_optimizer = checked_maker(optimizer, config)
    device = overrides.device or (config.device is None and task.source.device()) or pick_device(config.device)
    pick_bf16(device, config.bf16)
    ranks = Ranks.joined(device)
    validate.check_ranks(ranks, task.source, config)

    recipe = resolved_recipe(task, data, conversations, ref_model, optimizer, objective, config)
    checkpoints = (
        CheckpointManager(config, recipe, ranks, evaluates=evaluate is not None) if config.output_dir else None
    )
    folder = Path(config.output_dir or "").expanduser().absolute()
    trackers = Trackers(config.report_to, folder, config.project, config.run_name or folder.name, recipe)
    server = _server(task.source, config)
    rows = _rows(task, data, conversations, objective, config, ranks)
    evaluation = Evaluation.scheduled(task, config, evaluate)
    if server and evaluation:
        check_sampling(evaluation.settings)
    held_out = {"checksum": evaluation.checksum, "after": 0} if checkpoints and evaluation else None
    saved = checkpoints and seek_the_checkpoint(checkpoints, rows)

    progress = Progress(config.steps, shown=config.progress and ranks.leads)
    shows_pictures = overrides.shows_pictures
    if shows_pictures is None:  # a loop without data may sample anything
        shows_pictures = rows.shows_pictures if isinstance(rows, Feed) else rows is None
    models = overrides.models or loaded_models(
        task, ref_model, device, ranks, objective, config, shows_pictures, overrides.say or progress.say
    )
    parallel = models.parallel
    learner = Learner(
        parallel,
        models.reference if objective.beta > 0 else None,
        objective,
        Optimizer(parallel.model, config, make_optimizer, overrides.schedule),
        config,
        models.budget,
        measures_every_row=overrides.measures_every_row,
    )
    backend: BuiltinBackend | VllmBackend = BuiltinBackend(task, parallel, models.budget)
    if server is not None:
        weights = WeightSync(server, parallel, task.source.tokenizer, overrides.server_folder or config.output_dir)
        backend = VllmBackend(task, parallel, weights, samples_ahead=config.max_staleness > 0)
    worker = overrides.worker(task, backend, ranks, config)

    run = Run(
        config,
        task,
        ranks,
        models,
        worker,
        OnlineData(worker, rows) if isinstance(rows, Feed) else rows,
        learner,
        evaluation,
        checkpoints,
        Checkpointable(learner, config, rows, models.start, keeps_reference=ref_model is None, held_out=held_out),
        overrides.monitor(recipe, _largest_gap(parallel.policy, server, config) if conversations is None else None),
        trackers,
        progress,
        callbacks,
    )
    if config.progress:
        progress.say(describe(task, parallel.policy, rows, config, models.budget.tokens, ranks.size))
    if saved:
        resume(run, saved)
    return run


def _rows(
    task: Task, data: Any, conversations: Any, objective: Objective, config: TrainConfig, ranks: Ranks
) -> Feed | OfflineData | None:
    """Opens and checks the training data, and tries the rewards on its first prompt."""
    if conversations is not None:
        return OfflineData(conversations, task, objective, config)
    if data is None and (task.agent is None or task.agent.environment is None):
        task.longest_prompt(config)
        return None
    feed = task.feed(repeat({}) if data is None else data, config, config.shuffle_dataset)
    if config.check_rewards and task.scorer.names:
        ranks.each(lambda: task.try_out(feed.first))
    return feed


def _server(source: ModelSource, config: TrainConfig) -> ServerInfo | None:
    if config.vllm_server_base_url is None:
        return None
    check_sampling(config)
    key = None
    if config.vllm_api_key_env is not None and not (key := os.environ.get(config.vllm_api_key_env, "").strip()):
        raise GroupwiseError("The variable that vllm_api_key_env names is not set. Put the server's API key in it.")
    client = VllmClient(config.vllm_server_base_url, config.vllm_server_timeout, key)
    return checked_server(client, source, config.longest_sequence)


def _largest_gap(policy: Policy, server: ServerInfo | None, config: TrainConfig) -> float | None:
    """Returns how far rounding can put the sampler's log-probs from the trainer's, or None if more is expected."""
    is_expected = server and (config.active_filters or config.max_staleness)  # a server's are filtered, and stale
    return None if is_expected else rounding_gap(policy, server)
