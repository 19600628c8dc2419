"""The three guarantees, over random combinations of all options."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from groupwise import Objective
from groupwise.objective.levels import LEVELS
from groupwise.objective.options import AGGREGATIONS, KL_ESTIMATORS, SAMPLER_CORRECTION_MODES
from tests.objective.plain import plain_loss
from tests.objective.steps import assert_same, random_parts, random_step, run

seeded = settings(max_examples=500, derandomize=True, deadline=None, database=None)

PARAMETERS = {
    "ppo": {"epsilon": [3e-4, 0.2], "epsilon_high": [None, 4e-4, 0.28], "delta": [None, 1.3]},
    "cispo": {"cispo_weight_min": [0, 0.9], "cispo_weight_max": [1.1, 5]},
    "sapo": {"sapo_temperature_pos": [1, 2], "sapo_temperature_neg": [1.05, 3]},
    "vespo": {"vespo_k_pos": [0, 2], "vespo_lambda_pos": [1, 3], "vespo_k_neg": [1, 3], "vespo_lambda_neg": [0.5, 2]},
    "gmpo": {"epsilon": [0.05, 0.4], "epsilon_high": [None, 0.1]},
    "importance_sampling": {},
    "reinforce": {},
    "clip_cov": {
        "epsilon": [0.05, 0.2],
        "clip_cov_ratio": [2e-4, 0.3],
        "clip_cov_lb": [-0.1, 0.1],
        "clip_cov_ub": [0.5, 5],
    },
    "kl_cov": {"kl_cov_ratio": [2e-4, 0.3], "kl_cov_coef": [0.5, 1]},
    "dppo_tv": {"epsilon": [0.01, 0.2], "epsilon_high": [None, 0.05], "dppo_weight_max": [1.1, 20]},
    "dppo_kl": {"epsilon": [1e-3, 0.2], "epsilon_high": [None, 0.01], "dppo_weight_max": [1.1, 20]},
    "topr": {"topr_threshold": [0, 0.5]},
    "opmd": {"opmd_tau": [0.5, 1]},
}


@st.composite
def objectives(draw):
    def pick(choices):
        return {name: draw(st.sampled_from(values)) for name, values in choices.items()}

    options = pick(
        {
            "surrogate": list(PARAMETERS),
            "aggregation": AGGREGATIONS,
            "top_entropy_quantile": [1, 0.7, 0.2, 0],
            "off_policy_mask_threshold": [None, 0.0, 0.1],
            "sampler_correction_mode": [None, *SAMPLER_CORRECTION_MODES],
            "beta": [0, 0.3],
            "kl_estimator": KL_ESTIMATORS,
            "use_bias_correction_kl": [True, False],
            "entropy_coef": [0, 0.1],
        }
    )
    options |= pick(PARAMETERS[options["surrogate"]])
    if options["surrogate"] not in ("reinforce", "opmd"):
        options |= pick({"importance_sampling_level": LEVELS})
    if options["aggregation"] == "constant":
        options |= pick({"max_completion_length": [8, 100]})
    if options["sampler_correction_mode"]:
        options |= pick({"sampler_correction_clip_min": [None, 0.8], "sampler_correction_clip_max": [1.2, 3]})
    return Objective(**options)


@st.composite
def steps(draw):
    """Masks have holes and empty rows, some advantages are 0, and the sampler misses some tokens."""
    seed, rows, width = draw(st.integers(0, 10_000)), draw(st.integers(1, 6)), draw(st.integers(1, 6))
    inputs = random_step(seed, [width] * rows, draw(st.sampled_from([0.4, 3])), draw(st.booleans()))
    generator = torch.Generator().manual_seed(seed)

    def uniform(shape):
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    inputs["mask"] = (uniform((rows, width)) < 0.75) & (uniform((rows, 1)) < 0.85)
    inputs["advantages"] *= uniform(inputs["advantages"].shape) < 0.85
    inputs["sampling_logps"][uniform((rows, width)) < 0.1] = math.nan
    if shape := draw(st.sampled_from([None, (rows,), (rows, width)])):
        inputs["is_weights"] = 2 * uniform(shape) * (uniform(shape) < 0.9)
    return inputs


@seeded
@given(objectives(), steps(), st.sampled_from([math.nan, math.inf, -math.inf, -100, 1e30]), st.integers(0, 3))
def test_masked_means_absent(objective, inputs, junk, extra):
    rows, width = inputs["mask"].shape
    padded = {name: torch.nn.functional.pad(x, (0, extra) * x.ndim) for name, x in inputs.items()}
    mask = padded["mask"]
    spoiled = {name: torch.where(mask if x.ndim == 2 else mask.any(1), x, junk) for name, x in padded.items()}

    result = run(objective, spoiled | {"mask": mask})

    assert not result.grad[~mask].any()
    assert not result.grad_entropies[~mask].any()
    result.grad, result.grad_entropies = result.grad[:rows, :width], result.grad_entropies[:rows, :width]
    assert_same(result, run(objective, inputs))


@seeded
@given(objectives(), steps(), st.randoms(use_true_random=False))
def test_the_split_is_invisible(objective, inputs, random):
    assert_same(run(objective, inputs, random_parts(len(inputs["mask"]), random)), run(objective, inputs))


@seeded
@given(objectives(), steps())
def test_options_compose_as_the_plain_formula_says(objective, inputs):
    leaves = {name: inputs[name].clone().requires_grad_() for name in ("logps", "entropies")}
    want = plain_loss(objective, **inputs | leaves) + 0 * sum(leaves.values()).sum()
    want.backward()

    got = run(objective, inputs)

    torch.testing.assert_close(got.loss, want.item(), rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(got.grad, leaves["logps"].grad, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(got.grad_entropies, leaves["entropies"].grad, rtol=1e-10, atol=1e-10)


def test_a_part_may_be_padded_differently_from_the_plan():
    objective, inputs = Objective(top_entropy_quantile=0.4), random_step()
    plan = objective.plan(inputs["mask"], entropies=inputs["entropies"])
    total = 0
    for row, length in enumerate(inputs["mask"].sum(1)):
        part = {name: x[[row], :length] if x.ndim == 2 else x[[row]] for name, x in inputs.items()}
        total += objective(**part, plan=plan[[row]]).loss
    torch.testing.assert_close(total, objective(**inputs).loss)


def test_the_plan_keeps_its_filter_when_entropies_are_recomputed():
    objective, inputs = Objective(top_entropy_quantile=0.4), random_step()
    plan = objective.plan(inputs["mask"], entropies=inputs["entropies"])
    drifted = run(objective, inputs | {"entropies": inputs["entropies"] - 1e-6}, plan=plan)
    assert torch.equal(drifted.grad, run(objective, inputs).grad)
