"""Prompts to tokens: the built-in engine, the fallback on `generate`, and vLLM."""
