"""The optimizer, its schedule, gradient clipping, and the guard against a non-finite gradient."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from groupwise.calling import described, name_of
from groupwise.config import TrainConfig
from groupwise.errors import Diverged, GroupwiseError, optional_package, warn
from groupwise.learner.offload import OffloadedAdamW
from groupwise.learner.readback import read_back
from groupwise.model.fsdp import gathered, is_sharded, own_part
from groupwise.model.precision import dither
from groupwise.reporting.records import plain

Maker = Callable[..., Any]  # of one optimizer or several, from the parameters or from `named_parameters`

_OF_ADAMW = ("optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_NOT_SETTINGS = {"params", "param_names", "lr", "fused", "foreach", "capturable", "differentiable"}  # initial_lr is one
_LARGEST_WATCHED = 1 << 24
_IN_HOST_MEMORY = ("cpu", "mps")  # the devices that have no memory of their own


def checked_maker(given: Any, config: TrainConfig, device: torch.device) -> Maker:
    """Checks the Trainer's `optimizer` before the weights load, and returns a function that makes it."""
    if config.optimizer_offload:
        _check_offload(given, config, device)
    if given is None:
        if config.optim == "adamw":
            return partial(
                _adamw, partial(OffloadedAdamW if config.optimizer_offload else torch.optim.AdamW, fused=True), config
            )
        _refuse_sharding(kind := optional_package("torchao.optim", "8bit").AdamW8bit, config)
        return partial(_adamw, kind, config)
    is_made = _are_optimizers(given)
    if not is_made and not callable(given):
        raise GroupwiseError(f"optimizer must be a torch optimizer, or make one from parameters, not {given!r:.60}.")
    if is_made and config.fsdp:
        raise GroupwiseError("fsdp replaces the parameters that this optimizer holds. Pass its class, or a function.")
    takes_rate = not is_made and "lr" in signature(given).parameters and "lr" not in getattr(given, "keywords", ())
    for name in _OF_ADAMW if takes_rate else ("learning_rate", *_OF_ADAMW):
        if getattr(config, name) != getattr(TrainConfig, name):
            other = ", or give the function a parameter named lr" * (name == "learning_rate" and not is_made)
            raise GroupwiseError(
                f"{name} has no effect on the optimizer that you gave. Set it there and remove it{other}."
            )
    return (lambda _: given) if is_made else partial(given, lr=config.learning_rate) if takes_rate else given


class Optimizer:
    """A torch optimizer with its learning-rate schedule and clipping. `schedule` replaces the config's.

    `bf16` says that the model rounds its weights to bfloat16 when it computes.
    """

    def __init__(self, model: nn.Module, config: TrainConfig, make: Maker, schedule: Any = None, *, bf16: bool) -> None:
        self._bf16 = bf16
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._max_norm, self._inner = config.max_grad_norm, _made(make, self.parameters, config)
        self._watched = _a_few_of(list(self.parameters.values()))
        name = "constant_with_warmup" if config.lr_scheduler_type == "constant" else config.lr_scheduler_type
        self._schedule = schedule or get_scheduler(name, self._inner, config.warmup_steps, config.steps)
        self.settings = settings_of(self._inner.param_groups)  # now, since some optimizers keep their state there too

    @property
    def kind(self) -> str:
        """The class's name, for a checkpoint. Where AdamW keeps its state makes no difference to one."""
        parts = self._inner.parts if isinstance(self._inner, _Several) else [self._inner]
        return " and ".join("AdamW" if isinstance(each, OffloadedAdamW) else type(each).__name__ for each in parts)

    @property
    def rate(self) -> float:
        """The learning rate of the next step."""
        return float(self._inner.param_groups[0]["lr"])

    def allocate_gradients(self) -> None:
        """Gives every parameter that has no gradient one of zeros.

        None would not do: AdamW passes over a missing gradient, but momentum must act when rows are skipped. Made
        together and before any activation, they also do not break up the heap.
        """
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def drop_gradients(self) -> None:
        self._inner.zero_grad()

    def step(self) -> dict[str, float]:
        """Clips the gradients, updates the weights and frees the gradients. Returns the step's metrics."""
        total = nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        norm, rate = gathered(total), self.rate
        if self._bf16 and self._schedule.last_epoch == 0:
            for matrix in (p for p in self.parameters.values() if p.ndim > 1 and p.dtype == torch.float32):
                dither(own_part(matrix.detach()))
        before = [parameter.detach().clone() for parameter in self._watched]
        (self._update_on_device if self._can_skip_on_device(total) else self._update_from_host)(total, norm)
        moved = [parameter.detach() - old for parameter, old in zip(self._watched, before, strict=True)]
        norms = [norm, _norm(list(self.parameters.values())), _norm(moved), _norm(before)]
        grad_norm, weight_norm, change, size = (each.item() for each in read_back(norms))
        if not math.isfinite(grad_norm):
            warn("A step's gradient was not finite, so the weights were left alone. grad_norm shows which.")
        if not math.isfinite(weight_norm):
            raise Diverged
        self._schedule.step()
        return {"grad_norm": grad_norm, "learning_rate": rate, "weight_change": change and change / max(size, change)}

    def hold_still(self) -> None:
        """Gives the next step a rate of 0."""
        for group in self._inner.param_groups:
            group["lr"] *= 0  # in place, since torchao keeps it in a tensor

    def state(self) -> dict[str, Any]:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        return {
            "state": {names.get(id(key), key): value for key, value in self._inner.state.items()},
            "groups": [{k: v for k, v in group.items() if k != "params"} for group in self._inner.param_groups],
            "steps": self._schedule.last_epoch,
        }

    def state_tensors(self) -> list[Tensor]:
        """Returns every tensor of the optimizer's state. An 8-bit or sharded one gives the plain tensors in it."""
        return list({id(tensor): tensor for tensor in _plain_tensors(self._inner.state)}.values())

    def restore(self, read: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Loads a state that `read` fills in place. It takes a step to allocate one, so restore the weights after."""
        self.drop_gradients()
        self.allocate_gradients()
        self._step()
        saved = read(self.state())
        self._inner.state.clear()
        self._inner.state.update({self.parameters.get(key, key): value for key, value in saved["state"].items()})
        for group, values in zip(self._inner.param_groups, saved["groups"], strict=True):
            group.update(values)
        self._schedule.last_epoch = saved["steps"]

    def has_groups_like(self, stored: Sequence[Mapping[str, Any]]) -> bool:
        """Returns whether a checkpoint's parameter groups are those of an optimizer of this kind."""
        ours = self._inner.param_groups
        return len(stored) == len(ours) and all(
            type(a["lr"]) is type(b["lr"]) for a, b in zip(stored, ours, strict=True)
        )

    def carry_over(
        self, read: Callable[[dict[str, Any]], dict[str, Any]] | None, kept: Sequence[str], step: int
    ) -> None:
        """Loads any state that `read` has, keeps the settings named in `kept`, and moves the schedule to `step`."""
        groups, schedule = self._inner.param_groups, self._schedule
        own = [{name: deepcopy(group[name]) for name in kept if name in group} for group in groups]
        for settings, base, factor in zip(own, schedule.base_lrs, schedule.lr_lambdas, strict=True):
            settings["lr"] = base * factor(step)
        if read is not None:
            self.restore(read)
        for group, settings in zip(groups, own, strict=True):
            group.update(settings)
        schedule.last_epoch = step

    def _can_skip_on_device(self, total: Tensor) -> bool:
        """Returns whether the optimizer's kernel can skip a step by itself, and that spares the host a wait."""
        is_fused = type(self._inner) is torch.optim.AdamW and all(group["fused"] for group in self._inner.param_groups)
        return is_fused and total.device.type not in _IN_HOST_MEMORY and not is_sharded(total)

    def _update_from_host(self, total: Tensor, norm: Tensor) -> None:
        """Reads the gradients' norm, and then clips and steps, or skips."""
        norm = norm.cpu()
        if not norm.isfinite():
            self._inner.zero_grad()
        elif self._max_norm and norm > self._max_norm:
            nn.utils.clip_grads_with_norm_(self.parameters.values(), self._max_norm, total)
        self._step()

    def _update_on_device(self, total: Tensor, norm: Tensor) -> None:
        """Does the same without reading the norm, through the flag that fused AdamW has for torch's `GradScaler`."""
        if self._max_norm:
            nn.utils.clip_grads_with_norm_(self.parameters.values(), self._max_norm, total)
        vars(self._inner)["found_inf"] = (~norm.isfinite()).float()
        try:
            self._step()
        finally:
            del vars(self._inner)["found_inf"]

    def _step(self) -> None:
        try:
            self._inner.step()
        except torch.OutOfMemoryError as error:
            raise GroupwiseError(
                "The weights, their gradients and the optimizer's state do not fit the device, whatever the token "
                "budget. Use peft_config, optimizer_offload, optim='adamw_8bit', or fsdp on several GPUs."
            ) from error
        self._inner.zero_grad()  # the sampler takes their memory


class _Several(torch.optim.Optimizer):
    """Optimizers of different parameters as one, with their groups in order and one state for all."""

    def __init__(self, parts: Sequence[torch.optim.Optimizer]) -> None:
        super().__init__([p for part in parts for group in part.param_groups for p in group["params"]], {})
        self.parts, self.param_groups = parts, [group for part in parts for group in part.param_groups]
        for part in parts:
            self.state.update(part.state)
            part.state = self.state

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()


def settings_of(groups: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Returns the settings that change an update, each with a value for every parameter group."""
    names = {name for group in groups for name in group} - _NOT_SETTINGS
    values = {name: plain([group.get(name) for group in groups]) for name in sorted(names)}
    return {name: each for name, each in values.items() if " at 0x" not in str(each)}  # a function has no lasting text


def _a_few_of(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """Picks the weights for `weight_change`, in pairs, since only one of LoRA's two matrices moves at first."""
    matrices = [p for p in parameters if p.ndim > 1 and p.numel() <= _LARGEST_WATCHED]
    matrices = matrices or [min(parameters, key=torch.numel)]
    return matrices[len(matrices) // 3 :][:2] + matrices[2 * len(matrices) // 3 :][:2]


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    return gathered(nn.utils.get_total_norm(tensors))


def _plain_tensors(value: Any) -> Iterator[Tensor]:
    if hasattr(value, "__tensor_flatten__"):
        value = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _plain_tensors(item)


def _adamw(kind: Any, config: TrainConfig, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    matrices, others = ([p for p in parameters if (p.ndim > 1) == matrix] for matrix in (True, False))
    return kind(
        [{"params": matrices}, {"params": others, "weight_decay": 0.0}],  # norms and biases do not decay
        lr=config.learning_rate,
        betas=(config.adam_beta1, config.adam_beta2),
        eps=config.adam_epsilon,
        weight_decay=config.weight_decay,
    )


def _are_optimizers(value: Any) -> bool:
    several = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(each, torch.optim.Optimizer) for each in several)


def _made(make: Maker, named: dict[str, nn.Parameter], config: TrainConfig) -> torch.optim.Optimizer:
    try:
        takes_names = "named_parameters" in signature(make).parameters
        made = make(named_parameters=list(named.items())) if takes_names else make(list(named.values()))
    except (TypeError, ValueError, AttributeError) as error:
        raise GroupwiseError(
            f"Making the optimizer {name_of(make)} raised {described(error)}. It gets a list of the trained "
            "parameters, or of (name, parameter) pairs if it names named_parameters."
        ) from error
    parts = list(made) if isinstance(made, list | tuple) and made else [made]
    for kind in (type(part).__name__ for part in parts if not isinstance(part, torch.optim.Optimizer)):
        raise GroupwiseError(
            f"optimizer must return a torch optimizer or a list of them, not {kind}. For a schedule, set "
            "lr_scheduler_type."
        )
    for part in parts:
        if isinstance(part, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise GroupwiseError(f"{type(part).__name__} cannot step from one dense gradient. Use another optimizer.")
        _refuse_sharding(type(part), config)
    owners = Counter(
        each for part in parts for each in {id(p) for g in part.param_groups for p in g["params"] if p.requires_grad}
    )
    if owners.keys() != set(map(id, named.values())):
        lacking = next((f" It lacks {name}." for name, p in named.items() if id(p) not in owners), "")
        raise GroupwiseError(
            "The optimizer's parameters are not those that require a gradient in the model. Pass its class or a "
            f"function, which gets the right ones, and freeze those that must not move.{lacking}"
        )
    for name in (name for name, p in named.items() if owners[id(p)] > 1):
        raise GroupwiseError(f"Two optimizers have {name}, so it would take two steps. Give it to one of them.")
    return parts[0] if len(parts) == 1 else _Several(parts)


def _check_offload(given: Any, config: TrainConfig, device: torch.device) -> None:
    if given is not None:
        raise GroupwiseError("optimizer_offload has no effect on the optimizer that you gave. Remove one of the two.")
    if config.optim != "adamw":
        raise GroupwiseError(
            f"optimizer_offload cannot move the state of {config.optim}. Set optim='adamw', or remove it."
        )
    if config.fsdp:
        raise GroupwiseError("optimizer_offload cannot move a state that fsdp has sharded. Remove one of the two.")
    if device.type in _IN_HOST_MEMORY:
        raise GroupwiseError(
            f"optimizer_offload has no effect on {device.type}, which uses the host's memory. Remove it."
        )


def _refuse_sharding(kind: type, config: TrainConfig) -> None:
    if config.fsdp and kind.__module__.startswith("torchao"):
        raise GroupwiseError("With fsdp, torchao's quantised states could not be restored exactly. Use one of the two.")
