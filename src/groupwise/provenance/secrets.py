"""Hides keys in the Python files and settings that a run folder keeps a copy of, and finds where one was hidden."""

import ast
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from io import StringIO
from typing import Any

from groupwise.recipe_files import origin_of, settings_of
from groupwise.redaction import HIDDEN, keep_secret, redacted

HIDDEN_IN_CODE = "***hidden***"  # ordinary code has *** too

_AFTER = r"s?\d*(?:_\w*)?$"  # as in API_KEYS, API_KEY_2 and API_KEY_EAST
_KEY = re.compile(
    r"(?:(?:api|secret|access|private)_?key|(?:api|app|client)_?secret|authorization|(?:access|auth|api|hf)_?token)"
    + _AFTER
)
_PASSWORD = re.compile(rf"(?:secret|passw(?:or)?d){_AFTER}")  # or the answer of a game
_KEY_IF_RANDOM = re.compile(rf"(?:key|token|auth|credential){_AFTER}")  # ANSWER_KEY and eos_token are none
_ABOUT_A_KEY = re.compile(r"_(?:env|var|variable|name|file|path|dir|header|field|column|url|prompt|pattern|regex)s?$")
_OF_DATA = re.compile(r"(?:^|_)(?:sort|group|answer|label|split|cache|start|end|stop|bos|eos|pad|special)_")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w.+/=-]{16,}|sk-.+")
_WORDS = re.compile(r"(?:[a-z]{1,12}(?:\d{1,2}[a-z]?)?[_./-]){2,}[a-z]{0,12}\d{0,4}")
_WELL_KNOWN = re.compile(
    r"\b(?:sk-(?!learn-[a-z-]*(?![\w-]))[\w-]{16,}|(?:hf|ghp|gsk|github_pat)_[A-Za-z0-9_]{20,}|AKIA[A-Z0-9]{16}"
    r"|AIza[\w-]{35})"
)
_SECRET_FLAG = re.compile(r"--[\w-]*(?:token|key|secret|password)", re.I)
_PLACEHOLDERS = ("EMPTY", "none", "", "Bearer ")  # which clients of a local server are given, or that precede a key
_TEXT_TOKENS = ("STRING", "COMMENT", "FSTRING_MIDDLE")


def is_key(name: object, value: object) -> bool:
    """Returns whether a variable or setting of this name and value holds a server's key, and so no part of the task."""
    if not isinstance(value, str) or value in _PLACEHOLDERS:
        return False
    if _WELL_KNOWN.fullmatch(value):
        return True
    name = _in_snake_case(name)
    if _ABOUT_A_KEY.search(name) or (not _KEY.search(name) and _OF_DATA.search(name) and _WORDS.fullmatch(value)):
        return False
    may_be_one = _KEY_IF_RANDOM.search(name) or _PASSWORD.search(name)
    return bool(_KEY.search(name) or (may_be_one and _RANDOM.fullmatch(value)))


def is_secret(name: object, value: object) -> bool:
    """Returns whether a variable or setting of this name and value may hold a key or a password."""
    if not isinstance(value, str) or value in _PLACEHOLDERS:
        return False
    spelled = _in_snake_case(name)
    is_a_word = re.fullmatch(r"secret(?:_word)?s?", spelled) and value.isalpha() and value[1:].islower()  # of a game
    return is_key(name, value) or bool(_PASSWORD.search(spelled) and not _ABOUT_A_KEY.search(spelled) and not is_a_word)


def _in_snake_case(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", str(name)).lower()


def text_without_secrets(text: str, mark: str = HIDDEN) -> str:
    """Hides the keys in text. What stands in braces is left alone, since a format string names a variable there."""
    pieces = re.split(r"(\{[\w.\[\]'\"]*\})", text)
    pieces[::2] = [_WELL_KNOWN.sub(mark, redacted(piece, mark)) for piece in pieces[::2]]
    return "".join(pieces)


def flags_without_secrets(words: tuple[str, ...]) -> tuple[str, ...]:
    hidden = []
    for before, word in zip(("", *words), words, strict=False):
        name, joined, _ = word.partition("=")
        is_joined = joined and _SECRET_FLAG.fullmatch(name)
        is_value = _SECRET_FLAG.fullmatch(before) and not word.startswith("-")
        hidden.append(f"{name}={HIDDEN}" if is_joined else HIDDEN if is_value else text_without_secrets(word))
    return tuple(hidden)


def keep_the_secrets_of(functions: Iterable[Any], command: Sequence[str] = ()) -> None:
    """Has errors and warnings hide the keys among functions' settings and a command's flags."""
    for function in functions:
        settings = dict(getattr(function, "keywords", None) or {}) if isinstance(function, partial) else {}
        settings |= (settings_of(function) or {}) if origin_of(function) else {}
        keep_secret(*(value for name, value in settings.items() if is_secret(name, value)))
    for word, hidden in zip(command, flags_without_secrets(tuple(command)), strict=True):
        keep_secret(word.partition("=")[2] if hidden.endswith(f"={HIDDEN}") else word * (hidden == HIDDEN))


def code_without_secrets(source: str) -> str:
    """Hides the keys in Python source: strings under a key's name, and what looks like one in any string or comment."""
    named = {text for name, each in named_strings(ast.parse(source)) if is_secret(name, text := _text(each.value))}
    lines = StringIO(source).readlines()
    for token in reversed(list(tokenize.generate_tokens(StringIO(source).readline))):
        if tokenize.tok_name[token.type] not in _TEXT_TOKENS:
            continue
        hidden, quoted = token.string, re.fullmatch(r"""(?s)([a-zA-Z]*("{3}|'{3}|"|'))(.*)\2""", token.string)
        for secret in sorted(named, key=len, reverse=True):
            if quoted and quoted[3] == secret:
                hidden = quoted[1] + HIDDEN_IN_CODE + quoted[2]
            elif len(secret) >= 8:  # a short one would also match ordinary words
                hidden = hidden.replace(secret, HIDDEN_IN_CODE)
        if (hidden := text_without_secrets(hidden, HIDDEN_IN_CODE)) != token.string:
            (first, start), (last, end) = token.start, token.end
            lines[first - 1 : last] = StringIO(lines[first - 1][:start] + hidden + lines[last - 1][end:]).readlines()
    return "".join(lines)


def hidden_lines(tree: ast.AST) -> list[int]:
    """Returns the lines of a copied file on which a string begins that still has a hidden part."""
    strings = (each for each in ast.walk(tree) if isinstance(each, ast.Constant))
    return sorted({each.lineno for each in strings if HIDDEN_IN_CODE in _text(each.value)})


def named_strings(tree: ast.AST) -> Iterator[tuple[object, ast.Constant]]:
    """Yields each string that is assigned, passed, compared or looked up under a name, with that name."""
    for node in ast.walk(tree):
        pairs: list[tuple[ast.AST | str | None, ast.AST | None]] = []
        match node:
            case ast.Assign(targets, value):
                pairs = [(target, value) for target in targets]
            case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr():
                pairs = [(node.target, node.value)]
            case ast.For() | ast.comprehension():
                pairs = [(node.target, node.iter)]
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
                pairs = [(left, right)] * (not isinstance(left, ast.Constant))
            case ast.keyword(name, value):
                pairs = [(name, value)]
            case ast.Dict(keys, values):
                pairs = list(zip(keys, values, strict=True))
            case ast.arguments():
                pairs = [*zip(reversed(node.posonlyargs + node.args), reversed(node.defaults), strict=False)]
                pairs += zip(node.kwonlyargs, node.kw_defaults, strict=True)
            case ast.Call(ast.Attribute(owner, "append" | "extend" | "add"), [value]):
                pairs = [(owner, value)]
            case ast.Call(ast.Attribute(_, "add_argument"), flags, keywords):
                pairs = [(flag, each.value) for flag in flags for each in keywords if each.arg == "default"]
            case ast.Call(_, [ast.Constant() as variable, default]):  # as in os.getenv(NAME, DEFAULT)
                pairs = [(variable, default)]
        for key, given in pairs:
            yield from _strings_under(key, given)


def _strings_under(key: ast.AST | str | None, given: ast.AST | None) -> Iterator[tuple[object, ast.Constant]]:
    """Yields the strings that an expression may evaluate to or hold, each with the name that it gets."""
    parts: list[ast.expr] = []
    match given:
        case ast.Constant(str() | bytes()):
            names = key.elts if isinstance(key, ast.Tuple | ast.List) else [key]
            yield from ((_spelling(name), given) for name in names)
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            unpacked = key.elts if isinstance(key, ast.Tuple | ast.List) else []
            if len(unpacked) == len(items) and any(isinstance(each, ast.Constant) for each in items):
                for name, item in zip(unpacked, items, strict=True):
                    yield from _strings_under(name, item)
            else:
                parts = items
        case ast.BoolOp(_, values) | ast.Dict(_, values):
            parts = values
        case ast.IfExp(_, left, right) | ast.BinOp(left, _, right):
            parts = [left, right]
        case ast.Subscript(owner) | ast.Call(ast.Attribute(ast.Constant() as owner, "split" | "strip" | "encode")):
            parts = [owner]
        case ast.Call(_, arguments):  # a lone string is more often the name of a variable or a file
            parts = [each for each in arguments if not isinstance(each, ast.Constant) or _is_random(each.value)]
    for part in parts:
        yield from _strings_under(key, part)


def _is_random(value: object) -> bool:
    return bool(_RANDOM.fullmatch(text := _text(value))) and not re.fullmatch(
        r"[A-Z\d]+(?:_[A-Z\d]+)+|.*\.[a-z]+", text
    )


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value if isinstance(value, str) else ""


def _spelling(node: ast.AST | str | None) -> object:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.arg(name):
            return name
        case ast.Constant(value) | ast.Subscript(_, ast.Constant(str(value))):
            return value
        case ast.Starred(owner) | ast.Subscript(owner):
            return _spelling(owner)
    return node if isinstance(node, str) else ""
