"""The CPU benchmark reaches into the engine and the head, so a change to those must not break it unseen."""

from benchmarks.limit import Passes
from tests.tiny import tiny_trainer


def test_the_limit_sees_every_kind_of_pass():
    passes = Passes()
    trainer = tiny_trainer(callbacks=[lambda _: passes.end_step()])
    with passes.watching():
        trainer.train()
    products, attention = passes._steps[1]
    assert attention and {(part, with_gradient) for part, _, with_gradient in products} == {
        (part, with_gradient) for part in ("head", "layers") for with_gradient in (False, True)
    }
