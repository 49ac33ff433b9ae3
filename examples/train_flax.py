"""A small Flax trainer for engine=flax: a T5-like encoder and decoder with Adafactor, on random tokens.

One process drives all of a node's devices. Without a TPU or a GPU, it splits the CPU into that many.
"""

import argparse
import os
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def job(name: str) -> int:
    return int(os.environ[f"HPSEARCH_{name}"])


DTYPE = jnp.bfloat16 if os.environ.get("HPSEARCH_PRECISION") == "bf16" else jnp.float32


class Layer(nn.Module):
    @nn.compact
    def __call__(self, hidden: jax.Array, memory: jax.Array | None) -> jax.Array:
        def attend(*inputs: jax.Array, mask: jax.Array | None = None) -> jax.Array:
            return nn.MultiHeadAttention(job("NUM_HEADS"), use_bias=False, dtype=DTYPE)(*inputs, mask=mask)

        def project(width: int, value: jax.Array) -> jax.Array:
            return nn.Dense(width, use_bias=False, dtype=DTYPE)(value)

        mask = None if memory is None else nn.make_causal_mask(hidden[..., 0])
        hidden += attend(nn.RMSNorm(dtype=DTYPE)(hidden), mask=mask)
        if memory is not None:
            hidden += attend(nn.RMSNorm(dtype=DTYPE)(hidden), memory)
        normed, width = nn.RMSNorm(dtype=DTYPE)(hidden), job("FFN_HIDDEN_SIZE")
        return hidden + project(job("HIDDEN_SIZE"), nn.gelu(project(width, normed)) * project(width, normed))


class Model(nn.Module):
    rematerialised: int  # the first so many layers, counting the encoder's and then the decoder's

    @nn.compact
    def __call__(self, inputs: jax.Array, targets: jax.Array) -> jax.Array:
        embed, depth = nn.Embed(job("VOCAB_SIZE"), job("HIDDEN_SIZE"), dtype=DTYPE), job("NUM_LAYERS")
        layers = [(nn.remat(Layer) if number < self.rematerialised else Layer)() for number in range(2 * depth)]
        memory, hidden = embed(inputs), embed(targets[:, :-1])
        for layer in layers[:depth]:
            memory = layer(memory, None)
        for layer in layers[depth:]:
            hidden = layer(hidden, memory)
        logits = nn.Dense(job("VOCAB_SIZE"), use_bias=False, dtype=DTYPE)(nn.RMSNorm(dtype=DTYPE)(hidden))
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets[:, 1:]).mean()


def train(options: argparse.Namespace) -> None:
    jax.config.update("jax_num_cpu_devices", job("GPUS_PER_NODE"))
    devices, length = jax.device_count(), job("SEQ_LENGTH")
    mesh = Mesh(np.array(jax.devices()), ("data",))
    everywhere, by_sample = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(None, "data"))
    micro_batches = job("GBS") // (devices * options.mbs)
    model, optimizer, chance = Model(options.rematerialised), optax.adafactor(1e-2), np.random.default_rng(0)

    def tokens(count: int) -> jax.Array:
        shape = (micro_batches, devices * options.mbs, count)
        return jax.device_put(chance.integers(job("VOCAB_SIZE"), size=shape, dtype=np.int32), by_sample)

    def step(weights: optax.Params, state: optax.OptState, batch: tuple[jax.Array, jax.Array]) -> tuple:
        def add(total: optax.Params, micro_batch: tuple[jax.Array, jax.Array]) -> tuple[optax.Params, jax.Array]:
            loss, gradients = jax.value_and_grad(model.apply)(weights, *micro_batch)
            return jax.tree.map(lambda before, one: before + one / micro_batches, total, gradients), loss

        gradients, losses = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batch)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, losses.mean()

    batch = tokens(length), tokens(job("DECODER_SEQ_LENGTH") + 1)
    weights = jax.jit(model.init, out_shardings=everywhere)(jax.random.key(0), batch[0][0], batch[1][0])
    state = jax.device_put(optimizer.init(weights), everywhere)
    compiled = jax.jit(step, donate_argnums=(0, 1), out_shardings=everywhere).lower(weights, state, batch).compile()
    needs = compiled.memory_analysis()
    print(f"layout: dp={devices} mbs={options.mbs}")
    print(f"peak_memory_gib: {(needs.argument_size_in_bytes + needs.temp_size_in_bytes) / 2**30:.6f}")
    for _ in range(int(os.environ.get("HPSEARCH_MAX_STEPS", options.steps))):
        start = time.perf_counter()
        weights, state, loss = compiled(weights, state, batch)
        print(f"loss: {float(loss):.4f} step_time: {time.perf_counter() - start:.6f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbs", type=int, required=True)
    parser.add_argument("--rematerialised", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100)
    train(parser.parse_args())
