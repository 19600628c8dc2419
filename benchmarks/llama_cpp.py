"""Sampling beside llama.cpp, in float32: python -m benchmarks.llama_cpp PATH/llama-batched-bench.

scripts/build_llama_cpp.sh builds that program. Both sides read one prompt once, and then decode each row to a forced
length. Ours also draws its tokens, which llama.cpp's benchmark does not.
"""

import json
import re
import subprocess
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Any, NamedTuple

import torch
import typer

import groupwise as gw
from benchmarks.processes import processor
from benchmarks.workloads import MODEL


class Shape(NamedTuple):
    prompt: int
    rows: int
    new_tokens: int


SHAPES = (Shape(96, 32, 128), Shape(96, 16, 384), Shape(700, 16, 32))
# A cache in float16 is less exact than ours, but is llama.cpp's default.
SETTINGS = [
    ("-fa", attention, "-ctk", cache, "-ctv", cache) for attention, cache in product(("on", "off"), ("f16", "f32"))
]
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
}


def write_gguf(model: Any, path: Path) -> None:
    """Writes a Llama model with tied embeddings in float32, without its tokenizer."""
    from gguf import GGUFWriter

    config, writer = model.config, GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves
            weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(re.sub("|".join(_NAMES), lambda found: _NAMES[found[0]], name), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def check_build(log: str, capability: str) -> None:
    """Refuses a llama.cpp whose log shows that it lacks the vector instructions that torch uses here."""
    wanted = {"AVX2": "AVX2", "AVX512": "AVX512"}.get(capability, "NEON")
    if not re.search(rf"\b{wanted} = 1", log):
        raise typer.BadParameter(
            f"This llama.cpp was built without {wanted}, which makes it several times slower. Build one for this "
            "processor with scripts/build_llama_cpp.sh."
        )


def their_seconds(program: Path, weights: Path, shape: Shape, settings: tuple[str, ...]) -> float:
    numbers = {"-npp": shape.prompt, "-npl": shape.rows, "-ntg": shape.new_tokens, "-t": torch.get_num_threads()}
    numbers["-c"] = shape.prompt + shape.rows * shape.new_tokens + 256
    command = [program, "-m", weights, "-pps", "-kvu", "--output-format", "jsonl", "-lv", "4", *settings]
    done = subprocess.run(
        [*command, *(str(word) for pair in numbers.items() for word in pair)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{program} failed: {done.stderr[-2000:]}")
    check_build(log := done.stdout + done.stderr, torch.backends.cpu.get_cpu_capability())
    return json.loads(re.findall(r'\{"n_kv_max.*\}', log)[-1])["t"]


def our_seconds(trainer: "gw.Trainer", shape: Shape) -> float:
    prompt = gw.Prompt("A benchmark", "", tuple(Random(0).choices(range(100, 40_000), k=shape.prompt)), {})
    began = perf_counter()
    (group,) = trainer.sample([prompt], group_size=shape.rows, max_new_tokens=shape.new_tokens)
    seconds = perf_counter() - began
    assert {len(each.token_ids) for each in group.rollouts} == {shape.new_tokens}
    assert len({each.token_ids[:4] for each in group.rollouts}) == shape.rows  # equal rows would be computed once
    return seconds


def main(
    program: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="llama.cpp's llama-batched-bench.")],
    rounds: Annotated[int, typer.Option(min=1, help="Runs of each side, in alternation.")] = 3,
) -> None:
    from groupwise.engine.request import TokenRules

    trainer = gw.Trainer(MODEL, config=gw.TrainConfig(device="cpu", progress=False))
    trainer._run.worker.backend.tokens = TokenRules(frozenset(), frozenset())  # so that no row stops
    print(
        processor(),
        "",
        "| Prompt x rows x new tokens | groupwise (s) | llama.cpp (s) | Ratio | Its settings |",
        sep="\n",
    )
    print("|---" * 5 + "|")
    with TemporaryDirectory() as folder:
        write_gguf(trainer.model, weights := Path(folder, "model.gguf"))
        for shape in SHAPES:
            best = min(SETTINGS, key=lambda settings: their_seconds(program, weights, shape, settings))
            pairs = [(our_seconds(trainer, shape), their_seconds(program, weights, shape, best)) for _ in range(rounds)]
            ours, theirs = (sorted(side)[rounds // 2] for side in zip(*pairs, strict=True))
            cells = " x ".join(map(str, shape)), f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}", " ".join(best)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
