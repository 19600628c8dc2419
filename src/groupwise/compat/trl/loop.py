"""One call of `train`: groupwise's steps, with transformers' callback events and what they ask for in between."""

import math
from contextlib import ExitStack
from pathlib import Path
from time import time
from typing import Any

from transformers import TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from groupwise.compat.trl import checkpoints, logs, saving
from groupwise.compat.trl.run import Run
from groupwise.files import remove_folder
from groupwise.learner.batch import Batch
from groupwise.redaction import command_line_redacted
from groupwise.trainer.stalls import Stalled
from groupwise.types import Collected


class CallbackLoop:
    def __init__(self, trainer: Any, run: Run, resume_from_checkpoint: Any) -> None:
        self._trainer, self._run, self._args = trainer, run, trainer.args
        self._window, self._losses = logs.Window(), list[float]()
        self._new_batch: Collected | None = None
        self._watch, self._history = run.watch(), list[dict[str, float]]()
        state = TrainerState()
        if resume_from_checkpoint:
            state = checkpoints.restore(trainer, run, resume_from_checkpoint)
        state.compute_steps(self._args, run.shape.steps)
        state.max_steps, state.train_batch_size = run.shape.steps, self._args.per_device_train_batch_size
        state.num_train_epochs = math.ceil(run.shape.steps / run.shape.steps_per_epoch)
        state.is_local_process_zero = trainer.is_local_process_zero()
        state.is_world_process_zero = trainer.is_world_process_zero()
        trainer.state = self._state = state
        if resume_from_checkpoint:
            trainer._load_callback_state()

    def train(self) -> TrainOutput:
        started, state, per_epoch = time(), self._state, self._run.shape.steps_per_epoch
        with command_line_redacted():
            self._event("on_train_begin")
        if self._args.eval_on_start:
            self._trainer.evaluate()
        first, done = divmod(state.global_step, per_epoch)
        for epoch in range(first, state.num_train_epochs):
            if self._trainer.control.should_training_stop or state.global_step >= state.max_steps:
                break
            self._event("on_epoch_begin")
            self._epoch(epoch, done if epoch == first else 0)
            self._event("on_epoch_end")
            self._act()
        return self._finish(started)

    def _epoch(self, epoch: int, done_before: int) -> None:
        trainer, run, per_epoch = self._trainer, self._run, self._run.shape.steps_per_epoch
        for done in range(done_before + 1, per_epoch + 1):
            self._event("on_step_begin")
            if not self._step():
                trainer.control.should_training_stop = True
                return
            self._state.epoch = epoch + done / per_epoch
            self._event("on_step_end")
            self._act()
            self._stop_if_stalled()
            if trainer.control.should_training_stop:
                return
            if trainer.control.should_epoch_stop:
                run.stepper.position.pending = None
                run.feed.skip((epoch + 1) * (run.shape.prompts_per_epoch or 0))
                return

    def _step(self) -> bool:
        run, optimizer = self._run, self._trainer.optimizer
        self._trainer._attributes.refuse_edits()
        with ExitStack() as hooks:
            hooks.enter_context(optimizer.register_step_pre_hook(self._before_the_optimizer))
            hooks.enter_context(optimizer.register_step_post_hook(lambda *_: self._event("on_optimizer_step")))
            if not run.stepper.advance(self._record):
                return False
        metrics = run.stepper.position.unlogged or {}
        self._state.global_step = run.stepper.position.step
        self._losses.append(metrics["loss"])
        self._history.append(dict(metrics))
        self._watch.check(self._history)
        if "entropy_coef" in metrics:
            metrics["entropy_coef"] = run.learner.controller.coefficient  # as the step has left it
        self._window.add(logs.about_loss(metrics, run.objective))
        for name in ("grad_norm", "learning_rate"):
            self._window.set(name, metrics[name])
        if self._new_batch is not None:
            self._window.add(logs.about_batch(metrics) | self._new_batch.scores.metrics)
            self._window.set("num_tokens", self._state.num_input_tokens_seen)
            self._new_batch = None
        return True

    def _stop_if_stalled(self) -> None:
        try:
            self._run.stepper.stalls.check()
        except Stalled:
            if self._args.save_strategy != "no":
                self._save()
            raise

    def _record(self, collected: Collected, batch: Batch) -> None:
        self._new_batch = collected
        self._state.num_input_tokens_seen += sum(each.trained[0] + len(each.trained) for each in collected.examples)
        self._trainer._keep_completions(collected.groups, collected.scores, batch)

    def _before_the_optimizer(self, *_: Any) -> None:
        for _number in range(self._args.gradient_accumulation_steps - 1):
            self._event("on_substep_end")
        self._event("on_pre_optimizer_step")

    def _act(self) -> None:
        """On what the callbacks ask for."""
        trainer = self._trainer
        if trainer.control.should_log and self._window:
            trainer.log(self._window.take())
        if trainer.control.should_evaluate:
            is_best = trainer._determine_best_metric(metrics=trainer.evaluate(), trial=None)
            if self._args.save_strategy == "best":
                trainer.control.should_save = is_best
        if trainer.control.should_save:
            self._save()
            self._event("on_save")

    def _save(self) -> None:
        trainer, state, output_dir = self._trainer, self._state, Path(self._args.output_dir)
        folder = output_dir / f"checkpoint-{state.global_step}"
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(folder)
        checkpoints.write(trainer, self._run, folder)
        if self._args.push_to_hub:
            saving.push(trainer, folder)
        limit, best = self._args.save_total_limit, state.best_model_checkpoint
        self._run.ranks.lead(lambda: checkpoints.keep_newest(output_dir, limit, best))

    def _finish(self, started: float) -> TrainOutput:
        trainer, state, args, steps = self._trainer, self._state, self._args, len(self._losses)
        per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        metrics = speed_metrics("train", started, num_samples=steps * per_step, num_steps=steps)
        metrics |= {"total_flos": state.total_flos, "train_loss": sum(self._losses) / max(steps, 1)}
        of_the_last_step = ("loss", "grad_norm", "learning_rate")
        metrics |= {name: value for name, value in self._window.take().items() if name not in of_the_last_step}
        trainer.log(metrics)
        if (best := state.best_model_checkpoint) is not None:
            if args.load_best_model_at_end:
                trainer._load_best_model()
            last = Path(args.output_dir, f"checkpoint-{state.global_step}")
            if args.save_total_limit == 1 and last != Path(best):
                self._run.ranks.lead(lambda: remove_folder(last))
        self._event("on_train_end")
        trainer._finish_current_push()
        return TrainOutput(state.global_step, metrics["train_loss"], metrics)

    def _event(self, name: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, name)(self._args, self._state, trainer.control)
