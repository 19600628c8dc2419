"""Best-of-n fine-tuning: sample n completions for each prompt, and make the best one likelier."""

import groupwise as gw


def short_and_correct(completion: str, answer: str) -> float:
    return float(answer in completion) - len(completion) / 100


rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(10, 90) for b in range(1, 10)]

config = gw.TrainConfig(steps=15, max_new_tokens=16, learning_rate=3e-5, use_chat_template=True, prompts_per_batch=4)
objective = gw.Objective.preset("dapo", mask_truncated_completions=False)
trainer = gw.Trainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct", rows, [short_and_correct], objective=objective, config=config
)

for _ in trainer.steps():
    groups = trainer.sample(group_size=8)
    totals = iter(trainer.score(groups).totals)
    best = []
    for group in groups:
        scored = [(next(totals), rollout) for rollout in group.rollouts]
        best.append(gw.Group(group.prompt, [max(scored, key=lambda pair: pair[0])[1]]))
    # With an advantage of 1, the gradient is that of the log-likelihood.
    trainer.forward_backward(trainer.prepare(best, advantages=[1] * len(best)))
    trainer.optim_step()

print("Reward of all samples:", [round(step["reward"], 2) for step in trainer.history])
