"""What surrogates and advantage estimators share: a function whose keyword parameters become options."""

import inspect
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from groupwise.checks import Check
from groupwise.errors import GroupwiseError


@dataclass(frozen=True)
class Plugin:
    function: Callable[..., Tensor]
    checks: Mapping[str, Check] = field(default_factory=dict)
    built_in: bool = False

    @property
    def defaults(self) -> dict[str, Any]:
        """The parameters after the record."""
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        return {parameter.name: parameter.default for parameter in parameters}

    def parameters(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Its own parameters out of `options`, checked, with defaults for the rest."""
        chosen = {name: options.get(name, default) for name, default in self.defaults.items()}
        return chosen | {name: check(name, chosen[name]) for name, check in self.checks.items()}


PluginT = TypeVar("PluginT", bound=Plugin)


def register(registry: MutableMapping[str, PluginT], name: str, plugin: PluginT) -> None:
    """A user's name may be registered again, as when a notebook cell is rerun."""
    if name.lower() in registry and registry[name.lower()].built_in:
        raise GroupwiseError(f"{name!r} is built in. Register yours under another name.")
    for parameter, default in plugin.defaults.items():
        if default is inspect.Parameter.empty:
            raise GroupwiseError(f"Parameter {parameter!r} of {name!r} needs a default value.")
    registry[name.lower()] = plugin


def refuse_foreign(kind: str, registry: Mapping[str, Plugin], chosen: str, option: str) -> None:
    """If `option` is a parameter of other plugins in `registry`, say which."""
    owners = " or ".join(repr(name) for name, plugin in registry.items() if option in plugin.defaults)
    if owners:
        own = ", ".join(registry[chosen].defaults) or "no parameters"
        raise GroupwiseError(
            f"{option} has no effect under the {chosen!r} {kind}, which takes {own}. "
            f"Remove it, or set {kind} to {owners}."
        )
