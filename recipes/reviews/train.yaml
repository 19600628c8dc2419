# A sentiment model steers GPT-2 towards praise, and the KL penalty keeps it near its own language.
model: openai-community/gpt2
data: task.py:problems
rewards:
  - reward_model: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: positive}
evaluate: {data: "task.py:held_out", samples: 4, threshold: 0.5}
objective:
  preset: grpo
  beta: 0.05
config:
  steps: 30
  learning_rate: 2e-5
  max_new_tokens: 20
