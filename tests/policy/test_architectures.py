"""Each architecture in the manual's table takes the path that it claims, and agrees with transformers' own code."""

import re

import pytest
import torch

from groupwise.policy.policies import TreePolicy
from groupwise.policy.probe import choose_policy
from tests.policy.test_scoring import assert_matches_plain_twin, branching_rows
from tests.sampling.test_sampler import sample, sampler_of
from tests.shared import ROOT
from tests.tiny import ARCHITECTURES, FURTHER, tiny_model


def claimed_paths():
    rows = re.findall(r"^\| (Prefix tree|Fallback) \|(.*)", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    return {kind: path for path, kinds in rows for kind in re.findall(r"`(\w+)`", kinds)}


def test_the_table_lists_what_is_tested():
    assert claimed_paths().keys() == (ARCHITECTURES | FURTHER).keys()


@pytest.mark.parametrize("kind", ARCHITECTURES | FURTHER)
def test_path_scores_gradients_and_greedy_samples(kind):
    policy = choose_policy(model := tiny_model(kind))
    assert isinstance(policy, TreePolicy) == (claimed_paths()[kind] == "Prefix tree"), getattr(policy, "reason", "")
    assert_matches_plain_twin(policy, branching_rows())
    for group in sample(sampler_of(policy), size=2, temperature=0):
        prompt = torch.tensor([group.prompt.token_ids])
        want = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
        assert [list(rollout.token_ids) for rollout in group.rollouts] == [want[0, prompt.shape[1] :].tolist()] * 2
