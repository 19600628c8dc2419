# Stage 1 of 2: a few supervised steps on 64 queries. train.yaml comes next.
model: HuggingFaceTB/SmolLM2-135M-Instruct
conversations: task.py:examples
rewards: [task.py:same_result] # only for the held-out figures
evaluate: {data: "task.py:held_out", temperature: 0}
config:
  steps: 8
  learning_rate: 1e-4
  max_new_tokens: 48
  reward_workers: 2
  reward_timeout: 1
  on_reward_error: 0
  output_dir: runs/sql-warm
