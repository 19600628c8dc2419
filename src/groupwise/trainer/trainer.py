"""`Trainer`: the public calls. docs/own-loop.md shows how they fit together."""

import atexit
import os
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar, cast
from weakref import ref

from torch import Tensor

from groupwise.checks import flag, mapping, number, one_of, whole
from groupwise.config import TrainConfig
from groupwise.envs.tools import Toolbox
from groupwise.errors import GroupwiseError, warn
from groupwise.evaluation.evaluation import Evaluation
from groupwise.foreign_names import refuse_foreign_name
from groupwise.learner import reference
from groupwise.learner.batch import Batch, Minibatch
from groupwise.learner.teacher import checked_teacher
from groupwise.model.loading import ModelSource
from groupwise.model.saving import save_model
from groupwise.objective.objective import Objective, option_names
from groupwise.provenance.secrets import keep_the_secrets_of
from groupwise.rewards.scoring import Scorer
from groupwise.rollout.offline import OfflineData, conversation_batch
from groupwise.rollout.online import OnlineData
from groupwise.rollout.task import Task
from groupwise.runtime.signals import uninterrupted
from groupwise.trainer import inputs, loop, user_loop, validate
from groupwise.trainer.build import build
from groupwise.trainer.placement import Placement
from groupwise.trainer.run import Run
from groupwise.types import Group, Item, Metrics, Scores, as_scalar

_SCORES_REMEMBERED = 8  # calls within a step, whose rewards `prepare` can still report

Functions = Callable[..., Any] | Sequence[Callable[..., Any]]
Init = TypeVar("Init", bound=Callable[..., None])


def _explaining_unknown_arguments(init: Init) -> Init:
    """Makes an argument that belongs elsewhere, or that TRL spells so, an error that names the fix."""

    @wraps(init)
    def checked(*arguments: Any, **given: Any) -> None:
        for name in sorted(given.keys() - signature(init).parameters.keys()):
            refuse_foreign_name(name)
            if name in TrainConfig.names() or name in option_names():
                home = "TrainConfig" if name in TrainConfig.names() else "Objective"
                raise GroupwiseError(
                    f"{name} is not an argument of Trainer. It belongs to the {home}: {home}({name}=...)."
                )
        init(*arguments, **given)

    return cast(Init, checked)


class Trainer:
    """Trains `model` in place, from the newest checkpoint in `output_dir` if there is one.

    `train` runs the whole loop. For a loop of your own, use `steps`, `sample`, `score`, `prepare`, `minibatches`,
    `forward_backward` and `optim_step`; data and rewards are then optional. With several ranks, every rank makes the
    same calls, each with its own groups. Every argument is checked before the weights are loaded.

    Args:
        model: a hub id, a folder, or a loaded transformers model together with `tokenizer`. Each may be a LoRA adapter.
            A loaded vision-language model takes its processor as `tokenizer`.
        data: a JSON(L), CSV, TSV, text, Excel or Parquet file, a folder or pattern of such files, a list of dicts, a
            `datasets.Dataset`, a DataFrame, any iterable of rows, a `Source`, or a list of sources to mix.
        rewards: functions that score completions. Each receives, by keyword, what it names.
        tools: functions that the model may call, sync or async, with type hints.
        environment: makes a new object with `reset` and `step` for each episode.
        agent: in place of tools and an environment: a function that plays one episode through an OpenAI-style client,
            `{"command": [...]}` for a program that does, or a `Verifiers`, whose tasks are then the default `data`.
        conversations: in place of `data`, stored ones to learn from. Rewards then serve only `evaluate`.
        objective: an `Objective`, or the name of a preset.
        config: a `TrainConfig`.
        tokenizer: for a model that is already loaded, or in place of the model's own.
        peft_config: a `LoraConfig`, or its keys, to train a new adapter.
        ref_model: what the KL penalty measures against, in place of the starting model.
        teacher: a model to distil from, given as `model` is, or the address of a vLLM server that has one.
        optimizer: in place of AdamW: a torch optimizer, its class, or a function from the parameters, or from
            `named_parameters`, to one or several.
        evaluate: held-out data, the arguments of `evaluate`, or a dict of either by name. It is evaluated before the
            first step, every `eval_steps` steps and after the last.
        callbacks: functions that receive each step's metrics.
    """

    _corrects = False  # for a sampler whose probabilities can differ from the trainer's
    _has_stepped_alone: bool  # outside train() and steps()
    _recent_scores: deque[Scores]
    _user_loop: "ref[Generator[int, None, None]] | None" = None

    @_explaining_unknown_arguments
    def __init__(
        self,
        model: Any,
        data: Any = None,
        rewards: Functions | None = (),
        *,
        tools: Functions = (),
        environment: Callable[[], Any] | None = None,
        agent: Any = None,
        conversations: Any = None,
        objective: Objective | str = "dapo",
        config: TrainConfig | None = None,
        tokenizer: Any = None,
        peft_config: Any = None,
        ref_model: Any = None,
        teacher: Any = None,
        optimizer: Any = None,
        evaluate: Any = None,
        callbacks: Sequence[Callable[[Metrics], object]] = (),
    ) -> None:
        config = TrainConfig() if config is None else config
        if not isinstance(config, TrainConfig):
            raise GroupwiseError(f"config must be a TrainConfig, not {type(config).__name__}.")
        validate.check_callbacks(callbacks)
        validate.check_sources(data, conversations, environment, config)
        toolbox = Toolbox(tools, environment)
        agent = validate.checked_agent(agent, bool(toolbox.names) or environment is not None, config)
        data = validate.data_or_tasks(data, conversations, agent)
        scorer = Scorer(
            () if rewards is None else rewards,
            tools=bool(toolbox.names),
            environment=environment is not None,
            agent=agent is not None,
            on_error=config.on_reward_error,
            timeout=config.reward_timeout,
            workers=config.reward_workers,
            concurrency=config.reward_concurrency,
        )
        given = [*toolbox.functions.values(), *(each.function for each in scorer.rewards.values()), environment]
        keep_the_secrets_of([*given, getattr(agent, "function", None)], getattr(agent, "words", ()))
        scorer.before_exit = lambda _: None  # until there is something to save
        rewarding = scorer if conversations is None else None
        objective = validate.fitted_objective(objective, config, rewarding, corrects=False)
        loading = {
            name: getattr(config, name)
            for name in ("trust_remote_code", "load_in_4bit", "revision", "tokenizer_revision")
        }
        source = ModelSource(model, tokenizer, peft_config, config.processor_kwargs, **loading)
        self._corrects = conversations is None and Placement.of(source, config).can_differ
        objective = validate.fitted_objective(objective, config, rewarding, corrects=self._corrects)
        other = reference.checked_source(ref_model, model, source, objective, config)
        task = Task(source, scorer, toolbox, environment, config, agent)
        validate.warn_of_doubtful_settings(config)
        validate.warn_of_a_length_bias(objective)
        self._adopt(
            build(
                task,
                objective,
                config,
                data=data,
                conversations=conversations,
                ref_model=other,
                teacher=checked_teacher(teacher, model, source, objective, config),
                optimizer=optimizer,
                evaluate=evaluate,
                callbacks=callbacks,
            )
        )
        scorer.before_exit = partial(_before_exit, ref(self))  # a cycle would keep the model after the trainer

    @property
    def model(self) -> Any:
        """The transformers model that is being trained, in peft's wrapper if it has one."""
        return self._run.models.parallel.model

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""
        return self._run.task.source.tokenizer

    @property
    def config(self) -> TrainConfig:
        """The run's settings, which cannot be changed. `epochs` has been turned into `steps`."""
        return self._run.config

    @property
    def history(self) -> list[Metrics]:
        """One dict of metrics for each step that has been logged."""
        return self._run.history

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """The scheduled evaluations so far, from that before the first step. Each has `step`, `set` and `metrics`."""
        return self._run.evaluations.records

    @property
    def objective(self) -> Objective:
        """The objective. Assign another, or a preset's name, and it holds from the next call on."""
        return self._run.learner.objective

    @objective.setter
    def objective(self, objective: Objective | str) -> None:
        run = self._run
        scorer = None if isinstance(run.data, OfflineData) else run.task.scorer
        objective = validate.fitted_objective(objective, self.config, scorer, corrects=self._corrects)
        run.learner.set_objective(objective)
        run.monitor.set_objective(objective.options)
        validate.warn_of_a_length_bias(objective)

    def train(self) -> list[Metrics]:
        """Runs the steps that are left of `config.steps`. Returns one dict of metrics for each step so far."""
        _close(self._user_loop)
        loop.train(self)
        return list(self.history)

    def steps(self) -> Iterator[int]:
        """Drives a loop of your own until `config.steps` optimizer steps are taken. Yields the number taken so far.

        It goes on from the checkpoint that the trainer found. Between two passes of the body it logs, evaluates and
        saves, and it handles Ctrl-C and SIGTERM.
        """
        validate.refuse_dynamic_sampling(self.config)
        _close(self._user_loop)
        self._user_loop = ref(steps := user_loop.steps(self))
        atexit.register(_close, self._user_loop)
        return steps

    def sample(
        self, rows: Any = None, *, group_size: int | None = None, start_rewards: bool = False, **sampling: Any
    ) -> list[Group]:
        """Samples a group of rollouts for each prompt. Each call draws afresh.

        With several ranks, each gets its own share of the groups, which may be none.

        Args:
            rows: anything that the Trainer takes as data, the same on every rank, or a list of the `Prompt` of some
                of this rank's groups. By default, the next `prompts_per_batch` prompts of the trainer's data.
            group_size: in place of the config's.
            start_rewards: starts async rewards and reward workers on each rollout as it ends, as `train` does. `score`
                then collects their results, so nothing that they read may change in between.
            sampling: in place of the config's sampler options, such as `temperature` and `max_new_tokens`.
        """
        run, params = self._run, self.config.sampling(**sampling)
        size = self.config.group_size if group_size is None else whole(at_least=1)("group_size", group_size)
        if flag("start_rewards", start_rewards) and not run.task.scorer.names:
            raise GroupwiseError("start_rewards has no effect on a trainer without rewards. Remove it.")
        if rows is not None:
            with run.working("sample", "rows", begins_step=False), run.ranks.failing_together():
                prompts, share = inputs.prompts_of(rows, run.task, params, run.ranks)
                for prompt in prompts if start_rewards else ():
                    run.task.scorer.check_columns(prompt)
            return run.sample_prompts(prompts, size, params, start_rewards, share)
        if not isinstance(run.data, OnlineData):
            raise GroupwiseError("This trainer has no prompts to sample from. Give it data, or call sample(rows).")
        if (groups := run.sample_data(self.config.prompts_per_batch, size, params, start_rewards)) is None:
            raise GroupwiseError("The data has run out. A loop over steps() ends when it does.")
        return groups

    def score(self, groups: Sequence[Group]) -> Scores:
        """Runs the trainer's rewards on every rollout of `groups`."""
        run = self._run
        if not run.task.scorer.names:
            raise GroupwiseError("This trainer has no rewards. Give it some, or give prepare numbers of your own.")
        with run.working("score") as timer, timer.timing("time/rewards"):
            with run.ranks.failing_together():
                if not run.ranks.sum(len(groups := inputs.checked_groups(groups, run.task, run.ranks))):
                    raise GroupwiseError(
                        "There is no rollout to score. If your loop has dropped them all, skip the step."
                    )
                for group in groups:
                    run.task.scorer.check_columns(group.prompt)
            self._recent_scores.append(run.worker.score(groups, run.state.step, self.objective.reward_weights))
        return self._recent_scores[-1]

    def prepare(
        self,
        groups: Sequence[Group] | None = None,
        scores: Any = None,
        *,
        advantages: Any = None,
        conversations: Any = None,
    ) -> Batch:
        """Makes a batch for `forward_backward`: masks, advantages, and old and reference log-probs.

        The old log-probs are those of the weights as they are now, however often the batch is used.

        Args:
            groups: from `sample`. You may have dropped groups or rollouts.
            scores: what `score` returned, or a flat list with a number for each rollout. The objective turns them
                into advantages. With a teacher, they may be left out.
            advantages: in place of scores: for each rollout a number, or a number for each of its `token_ids`.
            conversations: in place of groups, rows such as the Trainer's `conversations`, for a supervised batch.
                Every rank gives the same ones.
        """
        run = self._run
        if conversations is None:
            collect = partial(inputs.collected_from, groups, scores, advantages, self._recent_scores, run)
            return run.prepare(collect, (type(scores) is Scores, advantages is None))
        if not (groups is scores is advantages is None):
            raise GroupwiseError("conversations make a batch of their own. Call prepare again for the groups.")
        collect = partial(conversation_batch, conversations, run.task, self.objective, self.config, run.ranks)
        return run.prepare(collect, "conversations")

    def minibatches(self, batch: Batch) -> Iterator[Minibatch]:
        """Yields the parts of `batch`: `steps_per_generation` of them, `num_iterations` times over."""
        return user_loop.minibatches(self._run, inputs.checked_batch(batch))

    def forward_backward(
        self, batch: Batch | Minibatch, objective: Objective | str | None = None, weight: float = 1.0
    ) -> Metrics:
        """Adds the gradient of a batch's loss to those since the last `optim_step`. Returns that loss's metrics.

        The loss is normalised over this batch alone, across all ranks.

        Args:
            batch: from `prepare` or `minibatches`.
            objective: for this call's loss, in place of the trainer's. The masks and advantages stay as prepared.
            weight: multiplies the loss.
        """
        part = batch if isinstance(batch, Minibatch) else inputs.checked_batch(batch).whole
        chosen = self.objective
        if objective is not None:
            chosen = validate.fitted_objective(objective, self.config, Scorer([]), corrects=self._corrects)
        weight = number()("weight", as_scalar(weight))
        with self._run.working("forward_backward", (hash(tuple(part.places)), repr(chosen), weight)):
            return self._run.learner.forward_backward(part, chosen, weight)

    def optim_step(self) -> Metrics:
        """Clips the gradients, updates the weights and clears the gradients. Returns the step's metrics."""
        run, config = self._run, self.config
        if not run.learner.calls:
            raise GroupwiseError("optim_step has no gradients. Call forward_backward on a batch first.")
        if not run.is_running and not self._has_stepped_alone:
            if run.checkpoints and run.checkpoints.resumed and not run.has_run:
                raise GroupwiseError(
                    f"This trainer has resumed after step {run.state.step}, and a step outside steps() would be taken "
                    "again at every start. Move it into the loop, as under `if step < 10:`, or set another output_dir."
                )
            validate.refuse_dynamic_sampling(config)
            validate.warn_of_options_that_need_steps(config)
            self._has_stepped_alone = True
        if run.state.step >= config.steps and config.lr_scheduler_type != "constant":
            ended = (
                f"The {config.lr_scheduler_type} schedule has brought the learning rate to 0 at steps={config.steps}"
            )
            if run.body is None:
                raise GroupwiseError(f"{ended}. Raise that, or set lr_scheduler_type='constant'.")
            warn(f"{ended}, so the rest of this pass changes nothing. Make steps a multiple of the steps in a pass.")
            run.learner.optimizer.hold_still()
        self._recent_scores.clear()
        return run.optim_step()

    def logprobs(self, groups: Sequence[Group], model: str = "policy") -> list[Tensor]:
        """Returns, for each rollout, a tensor with the log-prob of each of its `token_ids`. They have no gradient.

        They are at the temperature that the rollout was sampled at, or for a greedy one at the config's, and among
        the tokens that its filters and constraint left. Nothing predicts the first token of an agent's later branch,
        which gets NaN.

        Args:
            model: "policy" for the weights as they are now, "reference" or "teacher".
        """
        run, learner = self._run, self._run.learner
        others = {"reference": learner.required_reference, "teacher": learner.required_teacher}
        model = one_of(("policy", *others))("model", model)
        policy: Any = others[model]() if model in others else learner.parallel.policy
        by_place: dict[int, Tensor] = {}
        with run.working("logprobs", model, begins_step=False):
            with run.ranks.failing_together():
                groups = inputs.checked_groups(groups, run.task, run.ranks)
            for places, collected in inputs.every_token_of(groups, run.ranks):
                values = map(inputs.by_token, collected.examples, learner.logprobs(collected, policy))
                by_place.update(zip(places, values, strict=True))
        return [by_place[place] for place in sorted(by_place)]

    def gather(self, value: Item) -> list[Item]:
        """Returns a list with each rank's `value`, which is pickled. With one process, that is `[value]`.

        Use it for a decision that all ranks must take alike, such as `if not any(trainer.gather(len(kept)))`.
        """
        with self._run.working("gather", begins_step=False), self._run.ranks.failing_together():
            return self._run.ranks.gather(value)

    def log(self, metrics: Mapping[str, float] | None = None, /, **values: float) -> None:
        """Adds numbers of your own, by keyword or in a dict, to the step's metrics. Ranks' values are averaged."""
        self._run.log(inputs.checked_values(values if metrics is None else mapping("log's argument", metrics) | values))

    def stop(self) -> None:
        """Ends `train` after this step, or a loop over `steps` after this pass, with a checkpoint."""
        if not self._run.is_running:
            raise GroupwiseError("stop() ends train() or a loop over steps(), and neither is running. Use break.")
        self._run.is_stopping = True

    def evaluate(
        self,
        data: Any,
        *,
        samples: int = 1,
        threshold: float | None = None,
        success_reward: str | None = None,
        vote: Callable[[str], Hashable] | None = None,
        **sampling: Any,
    ) -> Metrics:
        """Returns mean rewards, pass@k and the majority vote on `data`, with intervals. It leaves training as it is.

        Args:
            data: held-out rows, in any form that the Trainer takes.
            samples: completions for each prompt.
            threshold: the score at which a completion succeeds; 1 by default.
            success_reward: the name of the reward that must reach it. With only `threshold`, the total must. With
                neither, the one built-in correctness reward decides, or else each reward gets its own figures.
            vote: gives the answer that a completion votes for.
            sampling: in place of the config's sampler options; `temperature=0` is greedy.
        """
        rules: dict[str, Any] = {"threshold": threshold, "success_reward": success_reward, "vote": vote}
        return self._run.evaluate(Evaluation(self._run.task, self.config, data, samples=samples, **rules, **sampling))[
            1
        ]

    def save(self, folder: str | os.PathLike[str], *, merge: bool = False, step: int | str | None = None) -> None:
        """Writes the model and its tokenizer, for `from_pretrained`.

        The folder holds its old model or the new one whatever happens, and its other files are left alone.

        Args:
            merge: writes an adapter merged into its base, and not alone.
            step: that of a checkpoint, or "best", to write its weights instead of the current ones.
        """
        run = self._run
        if step is not None and run.checkpoints is None:
            raise GroupwiseError("step names a checkpoint, and a run without output_dir has none. Remove it.")
        chosen = None if step is None or run.checkpoints is None else run.checkpoints.named(step, self.history)
        with uninterrupted(), run.working("save", begins_step=False):
            weights = run.checkpointable.weights_of(chosen) if chosen else nullcontext()
            with weights:
                path = Path(folder).expanduser()
                run.models.parallel.lead(lambda model: save_model(model, run.task.source, path, merge=merge))

    def _adopt(self, run: Run) -> None:
        self._run, self._has_stepped_alone = run, False
        self._recent_scores = deque(maxlen=_SCORES_REMEMBERED)
        self._save_at_exit: Callable[[Trainer], object] = Trainer._save_unless_checkpointed

    def _save_unless_checkpointed(self) -> None:
        """Saves the model to a temporary folder. Several ranks cannot, as their programs part ways after an error."""
        keeps_checkpoints = self.config.output_dir and self.config.save_total_limit
        if self._run.ranks.size == 1 and self._run.state.step and not keeps_checkpoints:
            self.save(folder := mkdtemp(prefix="groupwise-model-"))
            warn(f"The run has no checkpoints, so its model was saved to {folder}.")


def _close(reference: "ref[Generator[int, None, None]] | None") -> None:
    """Ends a loop over `steps()` that was left while something, such as a progress bar, still holds it."""
    steps: Any = reference and reference()
    if steps is not None and steps.gi_suspended:
        steps.close()


def _before_exit(reference: "ref[Trainer]", error: GroupwiseError) -> None:
    """Saves the run from another thread, while the main one is in a reward that nothing can interrupt."""
    if (trainer := reference()) is None:
        return
    run = trainer._run
    run.ranks.announce(error)  # the other ranks then take part in the checkpoint, as after any error
    vars(error)["on_every_rank"] = True
    if run.body is not None:
        run.body.error = error
    if run.is_running:
        run.save_after(error)
    trainer._save_at_exit(trainer)
