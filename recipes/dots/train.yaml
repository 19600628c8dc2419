# A vision-language model learns to count dots.
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: task.py:problems
rewards: [task.py:correct]
evaluate: {data: "task.py:held_out", temperature: 0, max_new_tokens: 32} # room for a whole sentence
objective:
  preset: dapo
  mask_truncated_completions: false
config:
  steps: 40
  prompts_per_batch: 6
  shuffle_dataset: false # each batch then holds every count
  learning_rate: 1e-6
  max_new_tokens: 6
  processor_kwargs: # one tile of 256 pixels, where the default is 17 tiles of 512
    do_image_splitting: false
    max_image_size: {longest_edge: 256}
    size: {longest_edge: 256}
    image_seq_len: 16
