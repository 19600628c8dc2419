# Stage 2 of 2, as train.yaml, for an agent on the OpenAI Agents SDK.
model: runs/calculator-agent-warm/model
data: task.py:problems
agent: agent.py:play
rewards: [final_number]
evaluate: {data: "task.py:held_out", temperature: 0}
objective:
  preset: dapo
  mask_truncated_completions: false # rambling on to the limit is a mistake to learn from
config:
  steps: 30
  learning_rate: 1e-5
  lr_scheduler_type: constant
  shuffle_dataset: false # each batch then holds the eight kinds of story
  max_new_tokens: 96
  output_dir: runs/calculator-agent
