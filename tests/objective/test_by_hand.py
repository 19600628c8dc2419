"""Cases small enough to work out on paper."""

import math
from itertools import product

import pytest
import torch
from pytest import approx

from groupwise import Objective
from tests.objective.steps import literal, preset, run

RATIOS, ADVANTAGES = [0.5, 1, 1.5, 0.5, 1, 1.5], [1, 1, 1, -1, -1, -1]


def six_tokens():
    """One token a row, so that levels agree and every aggregation but `constant` divides by 6."""
    return literal(logps=[[-1]] * 6, old_logps=[[-1 - math.log(r)] for r in RATIOS], advantages=ADVANTAGES)


def gate_slope(rho, tau):
    gate = 1 / (1 + math.exp(-tau * (rho - 1)))
    return 4 * gate * (1 - gate) * rho


PPO_GRADIENT = [-0.5, -1, 0, 0, 1, 1.5]
GRADIENTS = {
    **{name: (preset(name), PPO_GRADIENT) for name in ("grpo", "dapo", "bnpo", "gspo", "gspo_token", "luspo", "rloo")},
    "dr_grpo": (preset("dr_grpo", max_completion_length=4), [g / 4 for g in PPO_GRADIENT]),
    "dual clip": (preset("grpo", delta=1.4), [-0.5, -1, 0, 0, 1, 0]),
    "cispo": (preset("cispo", cispo_weight_min=0.6, cispo_weight_max=1.2), [-0.6, -1, -1.2, 0.6, 1, 1.2]),
    "sapo": (
        preset("sapo"),
        [-gate_slope(0.5, 1), -1, -gate_slope(1.5, 1), gate_slope(0.5, 1.05), 1, gate_slope(1.5, 1.05)],
    ),
    "vespo": (preset("vespo"), [-0.25 * math.exp(1.5), -1, -2.25 * math.exp(-1.5), 0.125 * math.e, 1, 3.375 / math.e]),
    "gmpo": (preset("gmpo"), PPO_GRADIENT),  # log 1.5 = 0.405 is just past its bound of 0.4
    "importance_sampling": (Objective(surrogate="importance_sampling"), [-0.5, -1, -1.5, 0.5, 1, 1.5]),
    "reinforce": (Objective(surrogate="reinforce"), [-1, -1, -1, 1, 1, 1]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_at_three_ratios_and_two_signs(name):
    objective, expected = GRADIENTS[name]
    assert (6 * run(objective, six_tokens()).grad[:, 0]).tolist() == approx(expected)


def test_only_ratios_pushed_past_a_bound_count_as_clipped():
    result = run(preset("grpo", delta=1.4), six_tokens())
    assert result.loss == approx((-0.5 - 1 - 1.2 + 0.8 + 1 + 1.4) / 6)
    expected = {
        "clip_ratio/low_mean": 1 / 6,
        "clip_ratio/high_mean": 1 / 6,
        "clip_ratio/region_mean": 2 / 6,
        "clip_ratio/low_min": 0,
        "clip_ratio/high_max": 1,
        "pg_clipfrac_lower": 1 / 6,
        "ESS": 6**2 / (6 * 7),
    }
    assert {name: result.metrics[name] for name in expected} == approx(expected)


@pytest.mark.parametrize("name", ["grpo", "gmpo"])
def test_a_ratio_exactly_on_a_bound_keeps_its_gradient(name):
    result = run(preset(name, epsilon=0), literal(logps=[[-1], [-2]], advantages=[1, -1]))
    assert result.grad.tolist() == [[-0.5], [0.5]]
    assert result.metrics["pg_clipfrac"] == 0


def test_gspo_metrics():
    # Mean log-ratios: 0.2 (clipped at 1.0004), 0.0002 (inside the bounds) and -0.3 (clipped at 0.9997).
    log_ratios = [[0.1, 0.2, 0.3], [0.1002, -0.0998, 9], [-0.2, -0.4, 9]]
    inputs = literal(
        logps=[[d - 1 for d in row] for row in log_ratios],
        old_logps=[[-1] * 3] * 3,
        mask=[[1, 1, 1], [1, 1, 0], [1, 1, 0]],
        advantages=[2, -1, -0.5],
    )
    for name in ("gspo", "gspo_token"):
        metrics = run(preset(name), inputs).metrics
        assert metrics["pg_loss"] == approx((-2 * 1.0004 + math.exp(0.0002) + 0.5 * 0.9997) / 3, abs=1e-12)
        assert metrics["pg_clipfrac"] == approx(5 / 7)
        assert metrics["ppo_kl"] == approx(-(0.6 + 0.0004 - 0.6) / 7)
        assert metrics["ppo_kl_seq"] == approx(-(0.2 + 0.0002 - 0.3) / 3)


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [("sequence_mean", (1 + 2) / 2), ("token_mean", 7 / 4), ("constant", 7 / (2 * 16)), ("sequence_sum", 7 / 2)],
)
def test_aggregations_count_live_rows_only(aggregation, expected):
    inputs = literal(logps=[[-1] * 3] * 3, mask=[[1, 0, 0], [1, 1, 1], [0, 0, 0]], advantages=[-1, -2, -5])
    assert run(preset("grpo", aggregation=aggregation), inputs).loss == approx(expected)


def test_mean_kl_weighs_tokens_not_parts():
    inputs = literal(
        logps=[[-1] * 9] * 2, ref_logps=[[-2] * 9, [-1] * 9], mask=[[1] + [0] * 8, [1] * 9], advantages=[0, 0]
    )
    assert run(Objective(beta=0.5, kl_estimator="k1"), inputs, [[0], [1]]).metrics["kl"] == approx(0.1)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_corrected_kl_has_the_true_gradient_in_expectation(estimator, level):
    logits = torch.tensor([0.3, -0.2, 1.0], dtype=torch.float64, requires_grad=True)
    old, ref = torch.tensor([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3]], dtype=torch.float64).log()
    logps = logits.log_softmax(0)
    objective = Objective(beta=1, kl_estimator=estimator, importance_sampling_level=level)
    expectation = 0
    for pair in map(list, product(range(3), repeat=2)):
        rows = {"logps": logps[None, pair], "old_logps": old[None, pair], "ref_logps": ref[None, pair]}
        expectation += old[pair].sum().exp() * objective(**rows, mask=torch.ones(1, 2), advantages=torch.zeros(1)).loss
    (got,) = torch.autograd.grad(expectation, logits, retain_graph=True)
    (want,) = torch.autograd.grad((logps.exp() * (logps - ref)).sum(), logits)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("mode", "weights"),
    [
        ("token_truncate", [2, 2.5, 0.6, 1]),
        ("token_mask", [2, 0, 0, 1]),
        ("sequence_truncate", [2.5, 2.5, 0.6, 0.6]),
        ("sequence_mask", [0, 0, 0, 0]),
    ],
)
def test_sampler_weights_and_their_metrics(mode, weights):
    gaps = [[math.log(2), math.log(4)], [math.log(0.5), math.nan]]
    inputs = literal(logps=[[-2, -2]] * 2, sampling_logps=[[-2 - g for g in row] for row in gaps], advantages=[-1, -1])
    bounds = {"sampler_correction_clip_min": 0.6, "sampler_correction_clip_max": 2.5}
    result = run(Objective(sampler_correction_mode=mode, **bounds), inputs)
    assert (4 * result.grad).flatten().tolist() == approx(weights)
    reported = [result.metrics[f"sampling/importance_sampling_ratio/{name}"] for name in ("min", "mean", "max")]
    assert reported == approx([min(weights), sum(weights) / 4, max(weights)])
    assert result.metrics["sampling/sampling_logp_difference/mean"] == approx(math.log(16) / 3)
    assert result.metrics["sampling/sampling_logp_difference/max"] == approx(math.log(4))


def test_a_sequence_weights_mean_is_over_rows():
    inputs = literal(logps=[[-1] * 3] * 2, mask=[[0, 1, 0], [1, 1, 1]], advantages=[1, 1], is_weights=[2, 1])
    assert run(Objective(), inputs).metrics["sampling/importance_sampling_ratio/mean"] == 1.5


def test_the_entropy_cut_is_not_moved_by_rounding():
    inputs = literal(logps=[[-1] * 11], entropies=[list(range(11))], advantages=[1])
    assert (run(Objective(top_entropy_quantile=0.7), inputs).grad != 0).sum() == 8  # rank 3 of 0..10, and above


def test_the_entropy_controller():
    objective = Objective(use_adaptive_entropy=True, entropy_coef=0.01, entropy_coef_max=0.017, entropy_coef_min=0.008)
    controller, alphas, reported = objective.entropy_controller(), [], []
    for entropy in (0.2, 0.1, 0.5, 0.5, 0.1, 0.1):
        output = objective(**literal(logps=[[-1]], entropies=[[entropy]], advantages=[0]), controller=controller)
        alphas.append(-output.loss.item() / entropy)
        reported.append(output.metrics["entropy_coef"])
        controller.update(output.stats)
    assert alphas == approx([0, 0.015, 0.017, 0, 0, 0.013])
    assert reported == approx([0.01, 0.015, 0.017, 0.012, 0.008, 0.013])
