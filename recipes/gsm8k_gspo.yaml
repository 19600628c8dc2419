# GSPO on grade-school maths. Ten steps show the machinery at work; they do not teach a 135M model arithmetic.
# The data is GSM8K (openai/gsm8k on the Hugging Face hub) as JSON Lines. Point --data at your own copy.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ../shared/gsm8k/train.jsonl
rewards: [final_number]
objective: gspo
config:
  steps: 10
  prompt_column: question
  use_chat_template: true
  prompts_per_batch: 16
  group_size: 8
  max_new_tokens: 160
  # GSPO's ratio is 1 on a batch's first update, so its clipping acts only when the batch is used further.
  steps_per_generation: 2
  num_iterations: 2
  learning_rate: 1e-6
