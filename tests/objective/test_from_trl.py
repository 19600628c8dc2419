from types import SimpleNamespace

import pytest

from groupwise import GroupwiseError, GroupwiseWarning, Objective


def test_loss_type_leaves_bounds_level_and_scaling_at_trls_defaults():
    assert Objective.from_trl({}) == Objective()
    o = Objective.from_trl({"loss_type": "dr_grpo"})
    assert (o.aggregation, o.max_completion_length, o.scale_rewards, o.epsilon) == ("constant", 512, "group", 0.2)


def test_fields_that_trl_would_not_read_are_left_out():
    config = SimpleNamespace(
        loss_type="sapo",
        epsilon=0.3,
        entropy_target=0.5,
        max_completion_length=64,
        learning_rate=1e-6,
        adam_epsilon=1e-8,
        scale_rewards=False,
        use_vllm=False,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode="sequence_mask",
        vllm_importance_sampling_cap=None,
    )
    assert Objective.from_trl(config) == Objective.preset("sapo", scale_rewards="none")


def test_vllm_brings_its_correction():
    o = Objective.from_trl({"use_vllm": True, "vllm_importance_sampling_clip_max": 2})
    assert (o.sampler_correction_mode, o.sampler_correction_clip_max) == ("sequence_mask", 2)


def test_epsilon_high_is_cispos_cap():
    assert Objective.from_trl({"loss_type": "cispo", "epsilon_high": 1.5}).cispo_weight_max == 1.5
    assert Objective.from_trl({"loss_type": "cispo"}).cispo_weight_max == 5


def test_vespo_always_sums_as_in_trl():
    assert Objective.from_trl({"loss_type": "vespo"}).importance_sampling_level == "sequence_sum"
    with pytest.warns(GroupwiseWarning, match="ignores importance_sampling_level"):
        objective = Objective.from_trl({"loss_type": "vespo", "importance_sampling_level": "sequence"})
    assert objective.importance_sampling_level == "sequence_sum"


def test_a_misspelt_field_is_refused():
    with pytest.raises(GroupwiseError, match="Did you mean 'epsilon_high'"):
        Objective.from_trl({"epsilon_hihg": 0.3})
