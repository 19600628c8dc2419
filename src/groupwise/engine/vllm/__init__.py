"""Sampling on a vLLM server, and keeping its weights equal to the policy's."""
