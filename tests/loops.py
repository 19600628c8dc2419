"""The loop of docs/own-loop.md."""

FOUR_UPDATES = {"steps": 6, "steps_per_generation": 2, "num_iterations": 2}


def own_loop(trainer, at=lambda place, step: None):
    """`at` is told of each place in the body."""
    for step in trainer.steps():
        groups = trainer.sample()
        at("sampled", step)
        scores = trainer.score(groups)
        batch = trainer.prepare(groups, scores)
        for number, part in enumerate(trainer.minibatches(batch)):
            trainer.forward_backward(part)
            at(f"gradient {number}", step)
            trainer.optim_step()
        at("end", step)


def plain_loop(trainer, batches, whole=False):
    """Without `steps()`. Returns what `optim_step` did."""
    returned = []
    for _ in range(batches):
        groups = trainer.sample()
        batch = trainer.prepare(groups, trainer.score(groups))
        for part in [batch] if whole else trainer.minibatches(batch):
            trainer.forward_backward(part)
            returned.append(trainer.optim_step())
    return returned
