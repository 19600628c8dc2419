"""Outside data, kept in a folder named `shared` beside the checkout. Tests that need it skip when it is absent."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"


def needs_shared(name):
    return pytest.mark.skipif(not (SHARED / name).exists(), reason=f"../shared/{name} is absent")


def shared_cases(name):
    if not (SHARED / name).exists():
        return [pytest.param(None, marks=needs_shared(name))]
    cases = map(json.loads, (SHARED / name).read_text().splitlines())
    return [pytest.param(case, id=case["id"]) for case in cases]
