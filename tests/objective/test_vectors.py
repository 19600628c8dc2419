"""Losses, gradients and advantages that other libraries computed."""

import math
from random import Random

import pytest
import torch

from groupwise import Objective, compute_advantages
from tests.objective.steps import random_parts, run
from tests.shared import shared_cases

pytestmark = pytest.mark.filterwarnings("ignore:LUSPO at token level")
both_precisions = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])


def assert_matches(got, want, tolerance, dtype):
    tolerance = tolerance if dtype == torch.float64 else 1e-4
    got, want = (torch.as_tensor(values, dtype=torch.float64) for values in (got, want))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@both_precisions
@pytest.mark.parametrize("case", shared_cases("vectors/objectives.jsonl"))
def test_objective_whole_and_in_random_parts(case, dtype):
    objective, expected = Objective.from_trl(case["config"]), case["expected"]
    inputs = {name: tensor(values, dtype) for name, values in case["inputs"].items()}
    random = Random(case["id"])
    for parts in [None, *(random_parts(len(inputs["mask"]), random) for _ in range(3))]:
        result = run(objective, inputs, parts)
        assert_matches(result.loss, expected["loss"], case["rtol"], dtype)
        assert_matches(result.grad, expected["grad_logps"], case["rtol"], dtype)
        assert_matches(result.grad_entropies, expected.get("grad_entropies", 0 * result.grad), case["rtol"], dtype)
        for name, value in expected["metrics"].items():
            assert_matches(result.metrics[name], value, 1e-6, dtype)
    if "is_weights" in expected:
        valid = inputs["mask"].bool()
        want = tensor(expected["is_weights"], dtype).reshape(len(valid), -1).expand(valid.shape)
        assert_matches(derived_weights(objective, inputs)[valid], want[valid], case["rtol"], dtype)


def derived_weights(objective, inputs):
    """Under REINFORCE with advantages of -1, a token's gradient is its weight over the number of tokens."""
    options = {name: value for name, value in objective.options.items() if name.startswith("sampler_correction")}
    inputs = inputs | {"advantages": -torch.ones_like(inputs["logps"])}
    return run(Objective(surrogate="reinforce", **options), inputs).grad * inputs["mask"].sum()


@both_precisions
@pytest.mark.parametrize("case", shared_cases("vectors/advantages.jsonl"))
def test_advantages(case, dtype):
    inputs, expected = case["inputs"], case["expected"]
    result = compute_advantages(tensor(inputs["rewards"], dtype), torch.tensor(inputs["group_ids"]), **case["config"])
    assert result.advantages.dtype == dtype
    assert_matches(result.advantages, expected["advantages"], case["rtol"], dtype)
    for name, value in expected.get("metrics", {}).items():
        assert_matches(result.metrics[name], value, 1e-6, dtype)


def tensor(values, dtype):
    def filled(value):
        return list(map(filled, value)) if isinstance(value, list) else math.nan if value is None else value

    return torch.tensor(filled(values), dtype=dtype)
