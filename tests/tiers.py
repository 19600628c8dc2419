"""Splits a test's cases between `make test` and the slow tests."""

import pytest


def cases(values, quick):
    """Returns `values` as parameters, of which all but the `quick` ones are marked slow."""
    assert all(each in values for each in quick)
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in values]
