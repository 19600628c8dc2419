"""The CPU benchmark reaches into the engine and the head, so a change to those must not break it unseen."""

import sys
from pathlib import Path

import pytest
import typer

from benchmarks.limit import Passes
from benchmarks.llama_cpp import check_build, features_of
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


def test_a_llama_cpp_without_this_processors_vectors_is_refused():
    check_build("CPU : AVX2 = 1 | AVX512 = 1 | ", "AVX512")
    for features in ("CPU : SSE3 = 1 | AVX2 = 1 | ", features_of(Path(sys.executable))):
        with pytest.raises(typer.BadParameter, match="does not report AVX512"):
            check_build(features, "AVX512")
