"""Parses numbers for the rewards: a text that is one number, or the number that a completion gives as its answer."""

import re
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from unicodedata import normalize

from groupwise.rewards.answers import ALTERNATIVE, Answer, bare, without_remark

_SIGN = "-\N{MINUS SIGN}\N{EN DASH}"
_CURRENCY = r"(?:\\?\$|[€£¥₹])"
# A minus sign after a word or bracket is a subtraction or a range.
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])[{_SIGN}]{_CURRENCY}?)?"
    r"(?:(?P<units>\d+) (?=\d+/[1-9]))?"
    r"(?P<digits>(?:[1-9]\d{0,2}(?P<gap>[, ])\d{3}(?:(?P=gap)\d{3})*(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>[1-9]\d*)(?![\d.]*\.\d)"
    r"|(?:[eE]| ?(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}]) ?10\^)\{?(?P<power>[-+]?\d+)\}?)?"
)
_WHOLE = re.compile(rf"\+?{_CURRENCY}? ?(?P<number>{_NUMBER.pattern}) ?(?:\\?%|{_CURRENCY}|°|\^\{{?\\circ\}}?)?")
_SEPARATOR = re.compile(
    r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}])(?=\d{3})"
)
_FRACTION = re.compile(r"(\d?) ?\\[dt]?frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))")
_POWER_OF_A_UNIT = re.compile(r"(?:(?<=[A-Za-z]{2})|(?<= m)|(?<=[A-Za-z]\}))\^\{?[23]\}?")
_STARTS_A_FORMULA = re.compile(r"(?:[\^_√/]|(?:±|\\pm|\\mp) ?|\\sqrt|\\[dt]?frac|\}\{)[{(]?-?\Z")
_ENDS_A_FORMULA = re.compile(r"\}? ?(?:\\(?:sqrt|pi|[dt]?frac)|[√π²³]|\^(?!\{?\\circ)|\}\{|/[a-z]\b(?<![hsm]))")
_OFFERS_ANOTHER = re.compile(
    rf"[^\d.!?\n]{{0,25}}\b{ALTERNATIVE}\b[^\d.!?\n]{{0,25}}|[.!?]\s+(?:or|alternatively)\b[^\d.!?\n]{{0,25}}|,",
    re.IGNORECASE,
)
_LISTS_ANOTHER = re.compile(r"[\s$,;|/]+(?:and )?\$?")
_CIRCUMSTANCE = re.compile(
    r"%? (?:(?!is |are |so |gives |makes )[a-z]+ ){0,3}(?:in|for|per|after|over|at|with|on) (?:the )?\$?"
)
_BOUND = re.compile(r" ?(?:\\text\{ ?)?or (?:more|less|fewer|greater|higher|lower)\b")
_TERM = re.compile(r"-?[\d.]+(?:!|[a-fijknp-rt-z])")  # the other letters are usually units
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE = re.compile(rf" ?(?:\\text\{{ ?)?({'|'.join(_SCALES)})\b", re.IGNORECASE)
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>|<unused\d+>")
_INDIAN_GROUPS = re.compile(r"(?<![\d,])[1-9]\d?(?:,\d\d)+,\d{3}(?![\d]|,\d)")
_ONE_CHARACTER_FRACTION = re.compile("[\xbc-\xbe\u2150-\u215e]")
_LARGEST_POWER = 1000


def parse_number(text: str) -> Fraction | None:
    r"""Parses a text that is one number and nothing else, such as -$1,200.50, 1e-06, 3/4 or \frac{3}{4}. Else None."""
    match = _WHOLE.fullmatch(_plain(bare(text)))
    return _value(match) if match else None


def stated_number(answer: Answer) -> Fraction | None:
    """Returns an answer's last number, or None if that is part of a formula or one of several alternatives."""
    answer = without_remark(answer)
    if (number := parse_number(answer.text)) is not None:
        return number
    text = _POWER_OF_A_UNIT.sub("", _plain(bare(_CONTROL_TOKEN.sub(" ", answer.text))))
    if not (matches := list(_NUMBER.finditer(text))) or offers_several(text):
        return None
    last = matches[-1]
    if answer.marked and len(matches) > 1 and not re.search(r"\w", text[: matches[0].start()]):
        gaps = [text[first.end() : second.start()] for first, second in pairwise(matches)]
        if all(map(_CIRCUMSTANCE.fullmatch, gaps)):  # as in "72 clips in 2 months"
            last = matches[0]
    if _BOUND.match(text, last.end()) or (answer.marked and _TERM.fullmatch(text)):
        return None
    if _STARTS_A_FORMULA.search(text[: last.start()][-10:]) or _ENDS_A_FORMULA.match(text, last.end()):
        return None
    result = re.sub(r"\\text\w*\{[^{}]*\}", "", text.rpartition("=")[2])
    is_a_formula = answer.marked and not re.search(r"(?<![\\a-z])[a-z]{2}", result, re.IGNORECASE)
    if is_a_formula and (len(_NUMBER.findall(result)) > 1 or re.search(r"[a-z\\] ?[-+]|[-+] ?[a-z\\]", result)):
        return None
    scale = _SCALE.match(text, last.end())
    return value * _SCALES[scale[1].lower()] if (value := _value(last)) and scale else value


def offers_several(text: str) -> bool:
    """Returns whether a text's last number is one of several alternatives, as in "11 or 13" or "11, 12, 13"."""
    text = _plain(text)
    matches = list(_NUMBER.finditer(text))
    if len(matches) < 2 or _value(matches[-2]) == _value(matches[-1]):
        return False
    gaps = [text[first.end() : second.start()] for first, second in zip(matches[-3:-1], matches[-3:][1:], strict=True)]
    is_all_numbers = not re.search(r"[^\W\d]|=", text)
    is_a_list = all(map(_LISTS_ANOTHER.fullmatch, gaps)) and (len(gaps) > 1 or is_all_numbers)
    is_a_range = (
        re.search(r"\bbetween \W?\Z", text[: matches[-2].start()][-20:], re.I) and gaps[-1].strip(" $") == "and"
    )
    return is_a_list or bool(is_a_range) or _OFFERS_ANOTHER.fullmatch(gaps[-1]) is not None


def _plain(text: str) -> str:
    """Rewrites LaTeX and Unicode digit separators and fractions as plain text."""

    def fraction(match: re.Match[str]) -> str:
        return f"{match[1]} {match[2] or match[3]}/{match[4] or match[5]}"

    text = _ONE_CHARACTER_FRACTION.sub(lambda m: " " + normalize("NFKC", m[0]).replace("\u2044", "/"), text)
    text = _INDIAN_GROUPS.sub(lambda match: match[0].replace(",", ""), text)
    return re.sub(rf"(?<=[{_SIGN}]) (?=\d+/)", "", _FRACTION.sub(fraction, _SEPARATOR.sub(",", text))).strip()


def _value(match: re.Match[str]) -> Fraction | None:
    def exactly(digits: str) -> Fraction:  # through Decimal, since int() refuses the endless digits of a model
        return Fraction(Decimal(digits.replace(",", "").replace(" ", "")))

    if abs(power := exactly(match["power"] or "0")) > _LARGEST_POWER:
        return None
    value = exactly(match["digits"]) / exactly(match["divisor"] or "1") * Fraction(10) ** int(power)
    value += exactly(match["units"] or "0")
    return -value if match["minus"] else value
