"""Converts chats to tokens and back, through the tokenizer's own chat template."""
