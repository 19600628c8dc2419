# A LoRA adapter learns to rewrite dates.
model: HuggingFaceTB/SmolLM2-360M-Instruct
peft_config: {r: 16, lora_alpha: 32, target_modules: all-linear}
data: task.py:problems
rewards: [task.py:correct]
evaluate: {data: "task.py:held_out", temperature: 0}
objective:
  preset: dapo
  mask_truncated_completions: false
config:
  steps: 20
  learning_rate: 2e-4
  max_new_tokens: 16
  system_prompt: Answer with the date and nothing else.
