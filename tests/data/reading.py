"""The data's readers without a run around them."""

from types import SimpleNamespace

from groupwise.data.feed import Feed
from groupwise.data.prompts import PromptEncoder
from groupwise.data.rows import Rows
from groupwise.data.source import sources_of
from tests.tiny import tiny_tokenizer

_NO_CHECKS = SimpleNamespace(check_prompt=lambda _: None, check_rows=lambda *_: None, reads=lambda _: True)


def read_rows(data):
    (source,) = sources_of(data)
    return [row[:2] for row in Rows(source, source.opened())]


def values(data):
    return [row for _, row in read_rows(data)]


def feed(data, encode=None, **options):
    return Feed(data, encode or PromptEncoder(tiny_tokenizer()), _NO_CHECKS, **{"max_prompt_length": None} | options)
