"""Fingerprints of rewards, tools, environments and agents, by which a run notices that its task has changed.

A user's function counts by its code, without comments, layout and type hints, and by the value of all that it can read:
helpers, variables, arguments, and the fields that it names. A built-in counts by its name and settings.

A run could never resume if what differs at every start counted. So a variable that is volatile, or that the task itself
changes, counts by the statements that assign it. If the task changes an argument, its first value counts.

A fingerprint lists a digest for each helper and global variable, so that an edit which two rewards share can be told.
"""

import ast
import dis
import inspect
import os
import re
import sys
import tempfile
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, lru_cache, partial
from itertools import islice
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from groupwise.data.checksums import digest
from groupwise.provenance import syntax
from groupwise.provenance.files import PACKAGE, imported_by, is_users_file, is_users_module
from groupwise.provenance.secrets import is_key, named_strings
from groupwise.provenance.state import Place, State, began_empty, field_of, first_value
from groupwise.provenance.volatility import ANY_OBJECT, GLOBAL, Variable, volatile_variables
from groupwise.rollout.task import Task

_SCALARS = (type(None), str, bytes, Number, np.generic, Enum, re.Pattern, PurePath, date, timedelta, range)
_CONTAINERS = (list, tuple, deque, Set, Mapping)
_DATA = (*_SCALARS, *_CONTAINERS, np.ndarray, torch.Tensor)
_WITHOUT_EFFECT = ("api_key_env", "concurrency", "device", "batch_tokens")  # of the built-ins' settings
_NO_SETTING = re.compile(r"(?:^|_)(?:port|pid|host|cache|memo)s?$|^__", re.IGNORECASE)
_CONSTRUCTORS, _CALLED_BY_US = ("__init__", "__post_init__", "__new__"), ("reset", "step", "close")
_MOST_ITEMS, _DEEPEST, _MOST_PASSES = 20_000, 60, 50
_A_MONTH = 30 * 86_400


def fingerprints(task: Task) -> dict[str, str]:
    """Returns a fingerprint for each part of the task, under a name such as "reward correct" or "environment"."""
    parts: dict[str, Any] = {f"reward {name}": [each.function] for name, each in task.scorer.rewards.items()}
    if (episodes := task.episodes) is not None:
        tools = zip(episodes.toolbox.functions.items(), episodes.toolbox.schemas, strict=True)
        # The model reads a tool's docstring and type hints in its schema.
        parts |= {f"tool {name}": [function, digest(schema)] for (name, function), schema in tools}
        parts |= {"environment": [episodes.environment]} if episodes.environment else {}
    parts |= {"agent": [task.agent.agent.definition]} if task.agent else {}
    return _fingerprints(parts)


def fingerprint(function: Callable[..., Any]) -> str:
    return _fingerprints({"": [function]})[""]


def _fingerprints(parts: Mapping[str, list[Any]]) -> dict[str, str]:
    """Describes the parts again until nothing is new, since code found late tells how to read earlier values."""
    state, last = State(), dict.fromkeys(parts, _Description(State(), None))
    for _ in range(_MOST_PASSES):
        known, before, last = len(state), last, {name: _Description(state, last[name]) for name in parts}
        for name, values in parts.items():
            last[name].add_piece(name, [last[name].of(each) for each in values])
        if len(state) == known and all(last[name].found == before[name].found for name in parts):
            break
    return {name: " ".join(sorted(each.pieces)) for name, each in last.items()}


class _Description:
    """One pass over a part of the task, which describes it as text that is the same in every process."""

    def __init__(self, state: State, earlier: "_Description | None") -> None:
        self.pieces, self._state = set[str](), state
        self.found: tuple[syntax.Usage, set[ast.Module]] = syntax.Usage(), set()  # for the next pass
        self._usage, modules = earlier.found if earlier else self.found
        self._volatile = volatile_variables(modules | _users_main())
        self._described: dict[int, tuple[Any, Any]] = {}  # holding the values keeps their ids apart
        self._depth = 0

    def add_piece(self, name: str, description: Any) -> str | None:
        if description is None:
            return None
        self.pieces.add(digest([name, description]))
        return name

    def of(self, value: Any) -> Any:
        """Describes a value. None stands for one that does not count."""
        if isinstance(value, _SCALARS):
            return _scalar(value)
        return self._once(value, partial(self._items if isinstance(value, _CONTAINERS) else self._object, value))

    def _once(self, value: Any, describe: Callable[[], Any]) -> Any:
        if id(value) not in self._described:
            self._described[id(value)] = value, "..."
            self._depth += 1
            description = describe() if self._depth < _DEEPEST else "..."
            self._depth -= 1
            self._described[id(value)] = value, description and digest(description)
        return self._described[id(value)][1]

    def _items(self, values: Any) -> Any:
        if values is os.environ or began_empty(values) or self._state.grows(values):
            return None
        if isinstance(values, Set):
            return sorted(repr(self.of(item)) for item in values) if len(values) <= _MOST_ITEMS else len(values)
        if isinstance(values, Mapping):
            items = islice(values.items(), _MOST_ITEMS)
            kept = [(key, item) for key, item in items if not self._state.includes((values, key), item)]
            return sorted(repr([self.of(key), not is_key(key, item) and self.of(item)]) for key, item in kept)
        return [len(values), *map(self.of, islice(values, _MOST_ITEMS))]

    def _object(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | torch.Tensor):
            with suppress(RuntimeError, NotImplementedError):  # a tensor may hold no values
                return [list(value.shape), self.of(value.reshape(-1)[:_MOST_ITEMS].tolist())]
            return None
        if isinstance(value, ModuleType):
            self._module(value)
            return None
        if made_by := field_of(value, "made_by"):
            return [made_by.name, self.of({k: v for k, v in made_by.settings.items() if k not in _WITHOUT_EFFECT})]
        if isinstance(value, partial):
            return self._partial(value)
        if isinstance(value, MethodType):
            self.found[0].used_later.add(getattr(value, "__name__", ""))
            return [self.of(value.__func__), self.of(value.__self__)]
        if not _is_users(value) and (inner := list(_wrapped_by(value))):
            return list(map(self.of, inner))
        if isinstance(value, FunctionType):
            return self._named_piece(value, self._function(value))
        if isinstance(value, type):
            return self._named_piece(value, self._class(value)) if _is_users(value) else value.__name__
        return self._instance(value)

    def _named_piece(self, value: Any, description: Any) -> Any:
        name = value.__qualname__ if isinstance(value, type) else value.__code__.co_qualname
        return description if "<" in name else self.add_piece(name, description)

    # Variables and fields

    def _named(self, label: str, value: Any) -> Any:
        """Describes the value of a variable, or of an attribute if the label begins with a dot."""
        if _is_no_setting(label.lstrip("."), value):
            return None
        if isinstance(value, dict) and label in self._usage.indexed and label not in self._usage.used_whole:
            return self._fields(value, [key for key in value if key in self._usage.words], [])
        return self.of(value)

    def _fields(self, owner: Any, names: Any, scopes: list[str], arguments: Set[str] = frozenset()) -> Any:
        """Describes fields of an object. `arguments` are those that a caller gave, which no statement shows."""
        described = []
        for name in sorted(names):
            place, value = (owner, name), field_of(owner, name)
            if self._is_volatile([(scope, name) for scope in scopes], value):
                continue
            if self._state.includes(place, value):
                value = self._first(place, value) if name in arguments else None
            described.append((name, self._named(f".{name}", value)))
        return [each for each in described if each[1] is not None] or None

    def _first(self, place: Place, value: Any) -> Any:
        return first_value(place, value) if isinstance(value, _DATA) and not self._state.grows(value) else None

    def _is_volatile(self, variables: list[Variable], value: Any) -> bool:
        return isinstance(value, _DATA) and not self._volatile.isdisjoint(variables)

    def _global(self, name: str, values: dict[str, Any], module: ast.Module | None) -> Any:
        if name not in values or _is_no_setting(name, value := values[name]):
            return None
        if isinstance(value, FunctionType) and not (_is_users(value) or value.__closure__ or [*_wrapped_by(value)]):
            return value.__name__  # a library may be upgraded
        if self._state.includes((values, name), value) or self._is_volatile([(GLOBAL, name)], value):
            description = self._statements(name, module, values, module) if module else None
        elif isinstance(value, str | PurePath) and _holds_the_file(value, values.get("__file__")):
            description = "the project"
        else:
            description = self._named(name, value)
        return self.add_piece(name, description)

    def _statements(self, name: str, scope: ast.AST, values: dict[str, Any], module: ast.Module | None) -> Any:
        def describe(node: ast.AST) -> Any:
            self.found[0].add(code := syntax.stripped(node), is_a_constructor=True)
            # The variable's functions are left out: what they change at the start is not state.
            names = [each for each in sorted(syntax.names_in(code) - {name}) if not callable(values.get(each))]
            return [_text_of(node), [self._global(each, values, module) for each in names]]

        return [self._once(each, partial(describe, each)) for each in syntax.assignments(scope, name)] or None

    def _module(self, module: ModuleType) -> None:
        """Adds a piece for each variable of one of the user's modules that the code names."""
        if not is_users_module(module):
            return
        values, tree = vars(module), syntax.module_of(module)
        self._add_module(tree, values)
        for name in filter(self._usage.reads, sorted(values)):
            self._global(name, values, tree)

    def _add_module(self, tree: ast.Module | None, values: Mapping[str, Any]) -> None:
        """Notes a file, and those that it has imported from, as places where a variable may get a volatile value."""
        if tree is not None and tree not in self.found[1]:
            names = [each.module for each in tree.body if isinstance(each, ast.ImportFrom) and each.module]
            modules = [
                sys.modules.get(each) for name in names for each in (name, f"{values.get('__package__')}.{name}")
            ]
            self.found[1].update(filter(None, [tree, *map(syntax.module_of, filter(is_users_module, modules))]))

    # Functions and classes

    def _function(self, function: FunctionType) -> Any:
        code, values = function.__code__, function.__globals__
        if Path(code.co_filename).is_relative_to(PACKAGE):
            return function.__name__
        outside = _variables_of(function)
        if (found := syntax.definition_of(function)) is None:
            kept = {name: value for name, (_, value) in outside.items()}
            return [
                _bytecode(code),
                self.of({k: v for k, v in kept.items() if isinstance(v, _SCALARS) or _is_users(v)}),
            ]
        node = _stripped(found.node)
        self.found[0].add(node, is_a_constructor=code.co_name in _CONSTRUCTORS)
        self._record_changes(function, {})
        described: list[Any] = []
        if is_users := _is_users(function):  # a library's counts with its settings, and without the rest of it
            self._add_module(found.module, values)
            described += map(self.of, imported_by(node, values.get("__package__")))
        for name, (place, value) in sorted(outside.items()):
            if place[0] is not values:
                described.append(self._local(name, place, value, function, found))
            elif is_users and name in syntax.names_in(node):
                described.append(self._global(name, values, found.module))
        return [_text_of(found.node), list(filter(None, described))]

    def _local(self, name: str, place: Place, value: Any, function: FunctionType, where: syntax.Definition) -> Any:
        """Describes a parameter's default, or a variable of an enclosing function."""
        scopes = [where.node] if place[0] is function else where.enclosing
        scope = next(
            (each for each in scopes if name in syntax.parameters(each) or syntax.assignments(each, name)), None
        )
        is_volatile = self._is_volatile([(getattr(scope, "name", "lambda"), name)], value)
        if scope is None or not (is_volatile or self._state.includes(place, value)):
            description = self._named(name, value)
        elif not is_volatile and _is_given(name, scope):
            description = self._named(name, self._first(place, value))
        else:
            description = [_text_of(each) for each in syntax.assignments(scope, name) if place[0] is not function]
        return description and [name, description]

    def _record_changes(self, function: Any, given: Mapping[str, tuple[Place, Any]]) -> None:
        """Records what a function changes of the variables outside it, and of its `given` parameters."""
        if not isinstance(function, FunctionType) or (found := syntax.definition_of(function)) is None:
            return
        variables = _variables_of(function) | dict(given)
        for change in syntax.changes(found.node) if function.__name__ not in _CONSTRUCTORS or not given else ():
            if change.path and change.path[0] in variables:
                self._state.add(change, *variables[change.path[0]])

    def _record_own_changes(self, kind: type, owner: Any) -> None:
        """Records what methods change of `self`. A setter that the task never calls changes a setting, not state."""
        for name, method in _methods(kind):
            is_special = name.startswith("__") and name != "__setattr__"
            if (is_special or name in (*_CALLED_BY_US, *self._usage.used_later)) and method.__code__.co_argcount:
                is_of_the_class = isinstance(field_of(kind, name), classmethod)
                first = method.__code__.co_varnames[0]
                self._record_changes(method, {first: ((method, first), kind if is_of_the_class else owner)})

    def _partial(self, bound: partial[Any]) -> Any:
        function, given = bound.func, {f"_{place}": each for place, each in enumerate(bound.args)} | bound.keywords
        with suppress(TypeError, ValueError):
            names = list(inspect.signature(function).parameters)
            given = dict(zip(names, bound.args, strict=False)) | dict(islice(given.items(), len(names), None))
            given |= bound.keywords
        self._record_changes(function, {name: ((bound, name), each) for name, each in given.items()})
        if isinstance(function, type):  # its instances share an argument that they keep without copying it
            kept = {name: name for name in getattr(function, "__dataclass_fields__", ())}
            for node in _constructors(function):
                kept |= syntax.stored_arguments(node)
            self._record_own_changes(function, SimpleNamespace(**{k: given.get(v) for k, v in kept.items()}))
        described = []
        for name, value in sorted(given.items()):
            if not self._is_volatile([(getattr(function, "__name__", "partial"), name)], value):
                first = self._first((bound, name), value) if self._state.includes((bound, name), value) else value
                described.append([name, self._named(name if isinstance(function, FunctionType) else f".{name}", first)])
        return [self.of(function), described]

    def _class(self, kind: type) -> Any:
        inherited = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
        self._record_own_changes(kind, inherited | {"__class__": kind})  # an instance, as yet without fields of its own
        self._add_module(syntax.module_of(module := inspect.getmodule(kind)), vars(module) if module else {})
        members = {name: each for name, each in vars(kind).items() if not _is_generated(name, each)}
        methods = {name: self.of(each) for name, each in members.items() if _is_a_method(each)}
        names = [
            name for name in members if name not in methods and (self._usage.reads(name) or not is_dataclass(kind))
        ]
        return [methods, self._fields(kind, names, [kind.__name__]), [self.of(base) for base in kind.__bases__]]

    def _instance(self, value: Any) -> Any:
        kind, fields = type(value), _field_names(value)
        is_a_namespace, is_users = isinstance(value, Namespace | SimpleNamespace), _is_users(kind)
        if kind.__module__.startswith("groupwise.") and not is_users and callable(value):
            plain = [name for name in fields if isinstance(field_of(value, name), (*_SCALARS, FunctionType))]
            return [kind.__name__, self._fields(value, plain, [])]
        if not (is_users or is_a_namespace or is_dataclass(kind)):
            return kind.__name__ if callable(value) else None
        self._record_own_changes(kind, value)
        names = [name for name in fields if self._usage.reads(name)]
        if not names and is_users and (is_dataclass(kind) or _is_extension(kind)):  # it is compared or shown whole
            names = [name for name in fields if not name.startswith("_")]
        scopes = [ANY_OBJECT, *(each.__name__ for each in kind.__mro__)]
        return [self.of(kind), self._fields(value, names, scopes, _given_fields(kind))]


def _is_users(value: Any) -> bool:
    """Returns whether the user wrote this function or class, or this object's class."""
    if isinstance(value, FunctionType):
        return is_users_file(value.__code__.co_filename)
    kind = value if isinstance(value, type) else type(value)
    return kind.__module__ == "__main__" or is_users_module(inspect.getmodule(kind))


def _is_extension(kind: type) -> bool:
    """Returns whether a class extends a library's, whose code may read any of its fields."""
    return any(not _is_users(base) and base.__module__ not in ("builtins", "abc", "typing") for base in kind.__mro__)


def _users_main() -> set[ast.Module]:
    main = sys.modules.get("__main__")
    return set(filter(None, [syntax.module_of(main)])) if is_users_module(main) else set()


def _is_no_setting(name: str, value: Any) -> bool:
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(is_key(name, each) for each in items) or (isinstance(value, _DATA) and bool(_NO_SETTING.search(name)))


def _holds_the_file(place: str | PurePath, file: str | None) -> bool:
    return file is not None and len(PurePath(place).parts) > 1 and Path(file).is_relative_to(place)


def _scalar(value: Any) -> str | None:
    """Returns a value as text, without what says only where a server or a project is, or when the program started."""
    if isinstance(value, str) and re.match(r"(?:https?|wss?)://\w", value, re.IGNORECASE):
        return "an address"
    if isinstance(value, PurePath) or (isinstance(value, str) and re.fullmatch(r"/[\w.-]+/[\w ./@+=~,-]+", value)):
        path = PurePath(value)  # whether it exists must not matter, since the run may make it
        is_temporary = path.parent == PurePath(tempfile.gettempdir()) or re.fullmatch(r"tmp\w{8}(?:\.\w+)?", path.name)
        return "a temporary file" if is_temporary else path.name
    is_now = isinstance(value, int | float) and value > 1e9 and abs(min(value, 1e10) - time.time()) < _A_MONTH
    if is_now or (isinstance(value, date) and getattr(value, "microsecond", None)):
        return "a time"
    return (
        repr([value.pattern, value.flags]) if isinstance(value, re.Pattern) else None if value is None else repr(value)
    )


_stripped = lru_cache(256)(syntax.stripped)


@lru_cache(256)
def _text_of(node: ast.AST) -> str:
    """Returns code in one layout, without comments, type hints, keys and servers' addresses."""
    node = syntax.stripped(node)
    keys = {string for name, string in named_strings(node) if is_key(name, string.value)}
    for each in ast.walk(node):
        if isinstance(each, ast.Constant) and isinstance(text := each.value, str):
            is_an_address = re.fullmatch(r"(?:https?|wss?)://\w\S*", text)
            each.value = "" if each in keys or is_an_address or is_key("", text.removeprefix("Bearer ")) else text
    return ast.unparse(node)


def _bytecode(code: CodeType) -> list[Any]:
    constants = [_bytecode(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return [code.co_code, code.co_names, constants]


@lru_cache(256)
def _global_names(code: CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    return own.union(*(_global_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _variables_of(function: FunctionType) -> dict[str, tuple[Place, Any]]:
    """Returns the globals, closure variables and defaults that a function uses, each with its place and value."""
    code, values = function.__code__, function.__globals__
    found: dict[str, tuple[Place, Any]] = {name: ((values, name), values.get(name)) for name in _global_names(code)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is assigned later
            found[name] = (cell, name), cell.cell_contents
    names, defaults = reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())
    for name, value in (dict(zip(names, defaults, strict=False)) | (function.__kwdefaults__ or {})).items():
        found[name] = (function, name), value
    return found


def _wrapped_by(value: Any) -> Iterator[Any]:
    """Yields the functions inside a property or a library's decorator."""
    names = {property: ("fget", "fset"), cached_property: ("func",)}.get(type(value), ("__wrapped__",))
    return filter(None, (field_of(value, name) for name in names))


def _is_a_method(member: Any) -> bool:
    return isinstance(member, FunctionType) or any(_wrapped_by(member))


def _is_generated(name: str, member: Any) -> bool:
    """Returns whether a class's member was written by Python or a library, as a dataclass's methods are."""
    code = field_of(member, "__wrapped__") or member
    if isinstance(code, FunctionType):
        return code.__code__.co_filename == "<string>" or not _is_users(code) or name.startswith("__annotate")
    return name.startswith(("__", "_abc_"))


def _methods(kind: type) -> Iterator[tuple[str, FunctionType]]:
    for base in filter(_is_users, kind.__mro__):
        for name, member in vars(base).items():
            if not isinstance(member, staticmethod) and not _is_generated(name, member):
                method = next(_wrapped_by(member), member)
                yield from [(name, method)] * isinstance(method, FunctionType)


def _field_names(value: Any) -> list[str]:
    slots = [
        name for base in type(value).__mro__ for name, each in vars(base).items() if inspect.ismemberdescriptor(each)
    ]
    names = {*slots, *(vars(value) if type(value).__dictoffset__ else ())}
    return [name for name in names if not isinstance(field_of(type(value), name), cached_property)]


def _given_fields(kind: type) -> set[str]:
    """Returns the attributes that a class's constructor makes of its arguments."""
    names = {name for name, each in getattr(kind, "__dataclass_fields__", {}).items() if each.default}
    for node in _constructors(kind):
        stored = {change.path[1] for change in syntax.changes(node) if len(change.path) == 2}
        names |= {each for each in stored if _reads_any(each, node, syntax.parameters(node) - {"self"})}
    return names


def _constructors(kind: type) -> list[syntax.Function]:
    found = (syntax.definition_of(method) for name, method in _methods(kind) if name in _CONSTRUCTORS)
    return [each.node for each in found if each]


def _is_given(name: str, scope: syntax.Function) -> bool:
    """Returns whether a function's variable is a parameter, or is computed from one."""
    return name in (arguments := syntax.parameters(scope)) or _reads_any(name, scope, arguments)


def _reads_any(assigned: str, scope: ast.AST, names: Set[str]) -> bool:
    return any(syntax.names_in(each) & names for each in syntax.assignments(scope, assigned))
