"""Sampling beside llama.cpp, in float32: python -m benchmarks.llama_cpp PATH/llama-batched-bench.

scripts/build_llama_cpp.sh builds that program. Both sides read one prompt once, and then decode each row to a forced
length. Ours also draws its tokens, which llama.cpp's benchmark does not.
"""

import json
import re
import subprocess
import sys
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
_PRINTS_FEATURES = """
import ctypes, sys
llama = ctypes.CDLL(sys.argv[1])
llama.llama_backend_init()
llama.llama_print_system_info.restype = ctypes.c_char_p
print(llama.llama_print_system_info().decode())
"""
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


def features_of(program: Path) -> str:
    """Returns what the program's libllama says of its build, or nothing if it has none. The program prints no such."""
    libraries = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    if not (found := re.search(r"libllama\.so\S* => (\S+)", libraries)):
        return ""
    return subprocess.run([sys.executable, "-c", _PRINTS_FEATURES, found[1]], capture_output=True, text=True).stdout


def check_build(features: str, capability: str) -> None:
    """Refuses a llama.cpp that lacks the vector instructions which torch uses here."""
    wanted = {"AVX2": "AVX2", "AVX512": "AVX512"}.get(capability, "NEON")
    if not re.search(rf"\b{wanted} = 1", features):
        raise typer.BadParameter(
            f"This llama.cpp does not report {wanted}, without which it is several times slower. Build one for this "
            "processor with scripts/build_llama_cpp.sh."
        )


def their_seconds(program: Path, weights: Path, shape: Shape, settings: tuple[str, ...]) -> float:
    numbers = {"-npp": shape.prompt, "-npl": shape.rows, "-ntg": shape.new_tokens, "-t": torch.get_num_threads()}
    numbers["-c"] = shape.prompt + shape.rows * shape.new_tokens + 256
    command = [program, "-m", weights, "-pps", "-kvu", "--output-format", "jsonl", *settings]
    done = subprocess.run(
        [*command, *(str(word) for pair in numbers.items() for word in pair)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{program} failed: {done.stderr[-2000:]}")
    return json.loads(re.findall(r'\{"n_kv_max.*\}', done.stdout + done.stderr)[-1])["t"]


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

    check_build(features_of(program), torch.backends.cpu.get_cpu_capability())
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
