# Stage 1 of 2, as warm_start.yaml, for an agent on the OpenAI Agents SDK. agent.yaml comes next.
model: HuggingFaceTB/SmolLM2-135M-Instruct
conversations: agent.py:warm_start_rows
agent: agent.py:play
rewards: [final_number] # only for the held-out figures
evaluate: {data: "task.py:held_out", temperature: 0}
config:
  steps: 10
  learning_rate: 1e-4
  max_new_tokens: 96
  output_dir: runs/calculator-agent-warm
