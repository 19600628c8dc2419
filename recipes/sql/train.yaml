# Stage 2 of 2: the model's queries are run, and those that give the right result are paid.
model: runs/sql-warm/model
data: task.py:questions
rewards: [task.py:same_result]
evaluate: {data: "task.py:held_out", temperature: 0}
objective:
  preset: dapo
  mask_truncated_completions: false # rambling on to the limit is a mistake to learn from
config:
  steps: 30
  prompts_per_batch: 16
  learning_rate: 5e-6 # larger steps make it forget one of the two joins
  warmup_steps: 5
  lr_scheduler_type: constant
  max_new_tokens: 48
  reward_workers: 2
  reward_timeout: 1 # a right query takes hundredths of a second
  on_reward_error: 0 # so one that hangs is a wrong answer
  output_dir: runs/sql
