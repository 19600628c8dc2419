"""Questions about a shop's SQLite database. A query is right if it returns what the reference query does."""

import re
import sqlite3
from collections.abc import Sequence
from functools import cache
from itertools import product
from random import Random
from typing import Any

_SCHEMA = "customers(id, city, age)\nproducts(id, color, price)\norders(customer_id, product_id, year, amount)"
_CITIES = ["Oslo", "Lima", "Rome", "Paris", "Cairo", "Tokyo", "Delhi", "Berlin", "Madrid", "Vienna", "Dublin", "Seoul"]
_COLORS = ["red", "blue", "green", "black", "white", "pink", "gray", "brown"]
_ROWS = 100_000  # in each table
_YEARS = range(2010, 2025)

_ASKED = {
    "COUNT(*)": ("How many orders were there {}?", "Count the orders {}."),
    "SUM(amount)": ("What is the total amount of the orders {}?", "How much was spent altogether on orders {}?"),
    "AVG(amount)": ("What is the mean amount of the orders {}?", "How large is a typical order {}?"),
    "MAX(amount)": ("What is the largest amount among the orders {}?", "How large was the biggest order {}?"),
    "MIN(amount)": ("What is the smallest amount among the orders {}?", "How much was the cheapest order {}?"),
}
_WHOSE = [
    *((f"from {city}", f"customers WHERE customer_id = id AND city = '{city}'") for city in _CITIES),
    *((f"of {color} products", f"products WHERE product_id = id AND color = '{color}'") for color in _COLORS),
]
_WHEN = {"in": "=", "before": "<", "after": ">", "since": ">="}


def _shop() -> sqlite3.Connection:
    """In memory, and closed to all but reading: the queries are a model's."""
    random, shop, numbers = Random("shop"), sqlite3.connect(":memory:"), range(_ROWS)

    def drawn(values: Sequence[Any]) -> list[Any]:
        return random.choices(values, k=_ROWS)

    tables = (
        (numbers, drawn(_CITIES), drawn(range(18, 90))),
        (numbers, drawn(_COLORS), drawn(range(1, 500))),
        (drawn(numbers), drawn(numbers), drawn(_YEARS), drawn(range(1, 10**6))),
    )
    for line, columns in zip(_SCHEMA.splitlines(), tables, strict=True):
        shop.execute(f"CREATE TABLE {line.replace('(id', '(id INTEGER PRIMARY KEY')}")
        insert = f"INSERT INTO {line.partition('(')[0]} VALUES ({', '.join('?' * len(columns))})"
        shop.executemany(insert, zip(*columns, strict=True))
    shop.commit()
    reading = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    shop.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY)
    return shop


_SHOP = _shop()  # on import, so that a worker's first call has its whole time limit


def same_result(completion: str, query: str) -> dict[str, float]:
    """The reward. `valid` is logged beside it."""
    try:
        result = _SHOP.execute(completion).fetchmany(2)
    except (sqlite3.Error, ValueError):
        return {"score": 0, "valid": 0}
    return {"score": result == _result_of(query), "valid": bool(result)}


def examples() -> list[dict[str, Any]]:
    """For the warm start. Every sixth forgets to join its tables, so SQLite pairs all their rows, and that hangs."""
    rows = []
    for number, row in enumerate(questions()[:64]):
        query = row["query"] if number % 6 else re.sub(r"\w+_id = id AND ", "", row["query"])
        rows.append({"messages": [*row["prompt"], {"role": "assistant", "content": query}]})
    return rows


def questions() -> list[dict[str, Any]]:
    return _all_questions()[200:1200]


def held_out() -> list[dict[str, Any]]:
    return _all_questions()[:200]


@cache
def _result_of(query: str) -> list[Any]:
    return _SHOP.execute(query).fetchall()


def _all_questions() -> list[dict[str, Any]]:
    """No two have the same query."""
    random, rows = Random("questions"), []
    for column, (whose, join), when, year in product(_ASKED, _WHOSE, _WHEN, _YEARS[2:-2]):
        question = random.choice(_ASKED[column]).format(f"{whose} {when} {year}")
        query = f"SELECT {column} FROM orders, {join} AND year {_WHEN[when]} {year}"
        prompt = [{"role": "system", "content": f"Answer in SQL.\n{_SCHEMA}"}, {"role": "user", "content": question}]
        rows.append({"prompt": prompt, "query": query})
    random.shuffle(rows)
    return rows
