"""Per-token advantages from a process reward: each token is judged by whether the text is still right."""

from statistics import fmean

import groupwise as gw

rows = [{"prompt": f"Count from {n} to {n + 2}.", "answer": f"{n}, {n + 1}, {n + 2}"} for n in range(10, 90)]
config = gw.TrainConfig(steps=15, max_new_tokens=12, learning_rate=1e-5, use_chat_template=True, prompts_per_batch=4)
objective = gw.Objective.preset("dapo", mask_truncated_completions=False)
trainer = gw.Trainer("HuggingFaceTB/SmolLM2-135M-Instruct", rows, objective=objective, config=config)


def process_reward(rollout: gw.Rollout, answer: str) -> list[float]:
    """1 for each token while the text is right, -1 for the first wrong one, and 0 after that."""
    rewards, target = [0.0] * len(rollout.token_ids), answer + trainer.tokenizer.eos_token
    for place in range(len(rewards)):
        is_right = target.startswith(trainer.tokenizer.decode(rollout.token_ids[: place + 1]))
        rewards[place] = 1.0 if is_right else -1.0
        if not is_right:
            break
    return rewards


for _ in trainer.steps():
    groups = trainer.sample()
    advantages = [process_reward(rollout, g.prompt.columns["answer"]) for g in groups for rollout in g.rollouts]
    trainer.forward_backward(trainer.prepare(groups, advantages=advantages))
    trainer.log(right_tokens=fmean(row.count(1.0) for row in advantages))
    trainer.optim_step()

print("Right tokens in a completion:", [step["right_tokens"] for step in trainer.history])
