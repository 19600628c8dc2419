# Stage 1 of 2: a few supervised steps teach SmolLM2 how a tool is called. train.yaml comes next.
model: HuggingFaceTB/SmolLM2-135M-Instruct
conversations: task.py:random_calls
tools: [task.py:calculate]
rewards: [final_number] # only for the held-out figures
evaluate: {data: "task.py:held_out", temperature: 0}
config:
  steps: 10
  learning_rate: 1e-4
  max_new_tokens: 96
  max_turns: 2
  output_dir: runs/calculator-warm
