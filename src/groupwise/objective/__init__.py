"""The policy-gradient objective: advantages, losses and metrics from tensors. It needs only torch."""
