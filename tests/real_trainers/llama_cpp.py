"""llama.cpp's server, from conda-forge, and a toy model with random weights for it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.real_trainers.releases import HOME, installed

BUILD = "9222"
HIDDEN, FFN, HEADS, LAYERS, WORDS, POSITIONS = 128, 256, 4, 2, 2048, 256
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": POSITIONS}
CONFIG |= {"hidden_size": HIDDEN, "intermediate_size": FFN, "num_attention_heads": HEADS, "num_key_value_heads": HEADS}
CONFIG |= {"num_hidden_layers": LAYERS, "vocab_size": WORDS}


def server():
    """It is installed once, and kept."""
    program = HOME / f"llama.cpp-{BUILD}/bin/llama-server"
    if not program.exists():
        channel = ["--override-channels", "--channel=conda-forge"]
        create = [os.environ.get("MAMBA", "micromamba"), "create", "--yes", "--quiet", f"--prefix={program.parents[1]}"]
        subprocess.run([*create, *channel, f"llama.cpp={BUILD}=cpu*"], check=True)
    return program


def toy(path):
    environment = os.environ | {"PYTHONPATH": f"{installed('gguf==0.19.0')}:{Path(__file__).parents[2]}"}
    subprocess.run([sys.executable, "-m", __name__, path], env=environment, check=True)
    return path


def _write(path):
    import gguf

    writer, chance = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(POSITIONS)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(FFN)
    writer.add_head_count(HEADS)
    writer.add_block_count(LAYERS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"▁w{number}" for number in range(3, WORDS))])
    writer.add_token_types(
        [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.NORMAL] * (WORDS - 3)]
    )
    layer = {f"attn_{name}": (HIDDEN, HIDDEN) for name in ("q", "k", "v", "output")}
    layer |= {"ffn_gate": (FFN, HIDDEN), "ffn_up": (FFN, HIDDEN), "ffn_down": (HIDDEN, FFN)}
    layer |= {"attn_norm": (HIDDEN,), "ffn_norm": (HIDDEN,)}
    shapes = {"token_embd": (WORDS, HIDDEN), "output_norm": (HIDDEN,), "output": (WORDS, HIDDEN)}
    shapes |= {f"blk.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", chance.normal(0, 0.05, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    _write(sys.argv[1])
