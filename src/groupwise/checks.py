"""Validators of option values. A `Check` takes an option's name and value, and returns the value in canonical form."""

import dataclasses
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from groupwise.errors import GroupwiseError, quoted, unknown_name
from groupwise.redaction import Url

Check = Callable[[str, Any], Any]


def number(
    *, at_least: float | None = None, above: float | None = None, at_most: float | None = None,
    below: float | None = None,
) -> Check:  # fmt: skip
    """Returns a check for a finite number within these bounds."""
    limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    wanted = " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)

    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real) or not _is_finite(value):
            raise GroupwiseError(f"{name} must be a finite number, not {quoted(value)}.")
        given = float(value)
        too_low = (at_least is not None and given < at_least) or (above is not None and given <= above)
        too_high = (at_most is not None and given > at_most) or (below is not None and given >= below)
        if too_low or too_high:
            raise GroupwiseError(f"{name} must be {wanted}, not {quoted(value)}.")
        return given

    return check


def _is_finite(value: Any) -> bool:
    return abs(value) <= sys.float_info.max  # math.isfinite raises on a long integer


def whole(*, at_least: int) -> Check:
    """Returns a check for an integer of at least `at_least`."""

    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
            raise GroupwiseError(f"{name} must be a whole number of at least {at_least}, not {quoted(value)}.")
        if int(value).bit_length() > 64:
            raise GroupwiseError(f"{name} must be below 2**64, not {quoted(value)}.")
        return int(value)

    return check


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise GroupwiseError(f"{name} must be true or false, not {quoted(value)}.")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise GroupwiseError(
            f"{name} must be text that is not empty, not {quoted(value)}. In a recipe, put it in quotes."
        )
    return value


def address(name: str, value: Any, schemes: str = "https?") -> Url:
    """Checks a server's URL. The error never quotes it, since it may hold a password."""
    try:
        if isinstance(value, str) and re.fullmatch(rf"(?:{schemes})://[^\s/]+\S*", value.strip(), re.IGNORECASE):
            return Url(value)
    except ValueError:
        pass
    raise GroupwiseError(
        f"{name} must be an address such as http://127.0.0.1:8000. A password's /, ? and # must be percent-encoded."
    )


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise GroupwiseError(f"{name} must map names to values, not {quoted(value)}.")
    return dict(value)


def one_of(accepted: Collection[str]) -> Check:
    """Returns a case-insensitive check for a name in `accepted`. That is read at each check, so a registry may grow."""

    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in accepted:
            raise unknown_name(name, value, accepted)
        return value.lower()

    return check


def optional(inner: Check) -> Check:
    return lambda name, value: None if value is None else inner(name, value)


def each(inner: Check) -> Check:
    """Returns a check that applies `inner` to each value and gives a tuple.

    A lone value, even a string, is one item.
    """

    def check(name: str, value: Any) -> tuple[Any, ...]:
        values = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
        return tuple(inner(f"Each of {name}", item) for item in values)

    return check


def option(default: Any, check: Check) -> Any:
    """Declares a field of a `Checked` dataclass, with its default and its check."""
    return dataclasses.field(default=default, metadata={"check": check})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checked:
    """The base class of option dataclasses. It refuses unknown names and runs each field's check."""

    def __new__(cls, *_: Any, **given: Any) -> Any:
        for name in given:
            if name not in cls.names():
                raise unknown_name("option", name, cls.names())
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, field.metadata["check"](field.name, getattr(self, field.name)))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def refuse_changed(self, names: Iterable[str], *, unless: str) -> None:
        """Raises if any of `names` differs from its default. `unless` names the switch that they need, which is off."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        for name in names:
            if getattr(self, name) != defaults[name]:
                raise GroupwiseError(f"{name} has no effect without {unless}. Set that too, or remove {name}.")
