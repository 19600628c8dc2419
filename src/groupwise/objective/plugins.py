"""The registry mechanism that surrogates and advantage estimators share."""

import inspect
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from groupwise.checks import Check
from groupwise.errors import GroupwiseError


@dataclass(frozen=True)
class Plugin:
    """A registered function whose keyword parameters become options of the objective."""

    function: Callable[..., Tensor]
    checks: Mapping[str, Check] = field(default_factory=dict)
    built_in: bool = False

    @property
    def defaults(self) -> dict[str, Any]:
        """Returns the function's parameters after the first, with their defaults."""
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        return {parameter.name: parameter.default for parameter in parameters}

    def parameters(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns this plugin's parameters from `options`, validated, with defaults for the rest."""
        chosen = {name: options.get(name, default) for name, default in self.defaults.items()}
        return chosen | {name: check(name, chosen[name]) for name, check in self.checks.items()}


PluginT = TypeVar("PluginT", bound=Plugin)


def register(registry: MutableMapping[str, PluginT], name: str, plugin: PluginT) -> None:
    """Adds a plugin. A built-in name is refused, but a user's may be reused, as when a notebook cell is rerun."""
    if name.lower() in registry and registry[name.lower()].built_in:
        raise GroupwiseError(f"{name!r} is built in. Register yours under another name.")
    for parameter, default in plugin.defaults.items():
        if default is inspect.Parameter.empty:
            raise GroupwiseError(f"Parameter {parameter!r} of {name!r} needs a default value.")
    registry[name.lower()] = plugin


def refuse_foreign(kind: str, registry: Mapping[str, Plugin], chosen: str, option: str) -> None:
    """Raises if `option` belongs to other plugins in `registry` than the chosen one, and names them."""
    owners = " or ".join(repr(name) for name, plugin in registry.items() if option in plugin.defaults)
    if owners:
        own = ", ".join(registry[chosen].defaults) or "no parameters"
        raise GroupwiseError(
            f"{option} has no effect under the {chosen!r} {kind}, which takes {own}. "
            f"Remove it, or set {kind} to {owners}."
        )
