"""Agents that call an OpenAI-style API, and the endpoint through which the policy answers them."""
