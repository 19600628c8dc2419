"""A supervised batch mixed into each step of reinforcement learning."""

import random

import groupwise as gw


def correct(completion: str, answer: str) -> float:
    return float(completion.strip() == answer)


rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(10, 90) for b in range(1, 10)]
demonstrations = [{"prompt": row["prompt"], "completion": row["answer"]} for row in rows[::10]]

config = gw.TrainConfig(steps=15, max_new_tokens=6, learning_rate=3e-5, use_chat_template=True, prompts_per_batch=4)
trainer = gw.Trainer("HuggingFaceTB/SmolLM2-135M-Instruct", rows, [correct], objective="grpo", config=config)

for step in trainer.steps():
    groups = trainer.sample()
    trainer.forward_backward(trainer.prepare(groups, trainer.score(groups)))

    chosen = random.Random(step).sample(demonstrations, 8)  # seeded by the step, so that every rank picks the same
    trainer.forward_backward(trainer.prepare(conversations=chosen), weight=0.5)
    trainer.optim_step()

print("Reward:", [step["reward"] for step in trainer.history])
