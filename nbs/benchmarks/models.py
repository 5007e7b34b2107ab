"""The models that the clipping benchmarks run. Each maker returns a loss function, parameters and a batch."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

import jaxutils as ju

Case = tuple[Callable[..., jax.Array], Any, Any]


def _case(forward: Callable[[jax.Array], jax.Array], inputs: np.ndarray, labels: np.ndarray) -> Case:
    model = hk.without_apply_rng(hk.transform(forward))

    def loss_fn(params: Any, batch: Any, key: Any) -> jax.Array:
        return ju.softmax_cross_entropy(model.apply(params, batch[0]), batch[1], "none")

    batch = jnp.asarray(inputs), jnp.asarray(labels)
    return loss_fn, jax.jit(model.init)(jax.random.key(0), batch[0][:1]), batch


def _images(forward: Callable[[jax.Array], jax.Array], *shape: int) -> Case:
    rng = np.random.default_rng(0)
    return _case(forward, rng.normal(size=shape), rng.integers(10, size=shape[0]))


def mlp(rows: int) -> Case:
    """784-1024-1024-10."""
    rng = np.random.default_rng(0)
    return _case(lambda x: hk.nets.MLP([1024, 1024, 10])(x), rng.normal(size=(rows, 784)), rng.integers(10, size=rows))


def cnn(rows: int) -> Case:
    """On 32×32×3 images: three 3×3 convolutions of 32, 64 and 128 channels, each pooled, then 2048-256-10."""

    def forward(x: jax.Array) -> jax.Array:
        for channels in (32, 64, 128):
            x = hk.avg_pool(jax.nn.relu(hk.Conv2D(channels, 3)(x)), (2, 2, 1), (2, 2, 1), "VALID")
        return hk.nets.MLP([256, 10])(x.reshape(len(x), -1))

    return _images(forward, rows, 32, 32, 3)


def fashion_cnn(rows: int) -> Case:
    """Tramèr and Boneh's network for Fashion-MNIST: two strided convolutions, each pooled, then 512-32-10."""

    def forward(x: jax.Array) -> jax.Array:
        for channels, window, padding in [(16, 8, (2, 2)), (32, 4, (0, 0))]:
            x = hk.max_pool(jnp.tanh(hk.Conv2D(channels, window, 2, padding=[padding] * 2)(x)), (2, 2, 1), 1, "VALID")
        return hk.nets.MLP([32, 10], activation=jnp.tanh)(x.reshape(len(x), -1))

    return _images(forward, rows, 28, 28, 1)


def cifar_cnn(rows: int) -> Case:
    """Their network for CIFAR-10: pairs of 3×3 convolutions of 32, 64 and 128 channels, pooled, then 2048-128-10."""

    def forward(x: jax.Array) -> jax.Array:
        for channels in (32, 64, 128):
            x = jnp.tanh(hk.Conv2D(channels, 3)(jnp.tanh(hk.Conv2D(channels, 3)(x))))
            x = hk.max_pool(x, (2, 2, 1), (2, 2, 1), "VALID")
        return hk.nets.MLP([128, 10], activation=jnp.tanh)(x.reshape(len(x), -1))

    return _images(forward, rows, 32, 32, 3)


def standardised_resnet(rows: int) -> Case:
    """On 32×32×3 images: residual blocks of 32, 64, 128 and 256 channels, with group norm and standardised kernels."""

    class Conv(hk.Module):
        def __call__(self, x: jax.Array, channels: int, window: int, stride: int = 1) -> jax.Array:
            w = hk.get_parameter("w", (window, window, x.shape[-1], channels), init=hk.initializers.VarianceScaling())
            gain = hk.get_parameter("gain", (channels,), init=jnp.ones)
            w = (w - w.mean((0, 1, 2))) * (gain * jax.lax.rsqrt(w.var((0, 1, 2)) * (w.size // channels) + 1e-4))
            return jax.lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def activate(x: jax.Array) -> jax.Array:
        return jax.nn.relu(hk.GroupNorm(16)(x))

    def forward(x: jax.Array) -> jax.Array:
        x = Conv()(x, 32, 3)
        for channels, stride in [(32, 1), (64, 2), (128, 2), (256, 2)]:
            h = activate(x)
            shortcut = x if stride == 1 else Conv()(h, channels, 1, stride)
            x = shortcut + Conv()(activate(Conv()(h, channels, 3, stride)), channels, 3)
        return hk.Linear(10)(activate(x).mean((1, 2)))

    return _images(forward, rows, 32, 32, 3)


def decoder(
    rows: int, length: int, layers: int, width: int, vocabulary: int, positions: int, tied: bool = True
) -> Case:
    """GPT-2's architecture, with heads of 64. If `tied`, the output layer is the embedding."""

    def norm(x: jax.Array) -> jax.Array:
        return hk.LayerNorm(-1, True, True)(x)

    def forward(tokens: jax.Array) -> jax.Array:
        init = hk.initializers.RandomNormal(0.02)
        embed = hk.get_parameter("embed", (vocabulary, width), init=init)
        x = embed[tokens] + hk.get_parameter("position", (positions, width), init=init)[:length]
        for _ in range(layers):
            q, k, v = jnp.split(hk.Linear(3 * width)(norm(x)).reshape(*tokens.shape, -1, 64), 3, 2)
            x += hk.Linear(width)(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
            x += hk.Linear(width)(jax.nn.gelu(hk.Linear(4 * width)(norm(x))))
        return norm(x) @ (embed if tied else hk.get_parameter("head", (vocabulary, width), init=init)).T

    text = np.random.default_rng(0).integers(vocabulary, size=(rows, length + 1))
    return _case(forward, text[:, :-1], text[:, 1:])


def deep_mlp(rows: int, layers: int, width: int) -> Case:
    """Dense layers with biases and `tanh`, each with leaves of its own, in a Python loop."""
    rng = np.random.default_rng(0)
    params = [
        {"w": jnp.asarray(rng.normal(size=(width, width)) / width**0.5, jnp.float32), "b": jnp.zeros(width)}
        for _ in range(layers)
    ]

    def loss_fn(params: Any, batch: Any, key: Any) -> jax.Array:
        x, y = batch
        for layer in params:
            x = jnp.tanh(x @ layer["w"] + layer["b"])
        return ((x - y) ** 2).mean(1)

    return loss_fn, params, tuple(jnp.asarray(rng.normal(size=(2, rows, width)), jnp.float32))


LLAMA = {"layers": 4, "width": 512, "hidden": 1408, "heads": 8, "kv_heads": 2, "vocabulary": 4096}


def llama_lora(rows: int, length: int, rank: int) -> tuple[Case, Any]:
    """Llama's architecture at the sizes `LLAMA`, with an adapter on every projection, and then its frozen weights.

    The weights have the names and the layout of `transformers`, and the adapters are scaled by 2.
    """
    layers, width, hidden, heads, kv_heads, vocabulary = LLAMA.values()
    rng, size = np.random.default_rng(0), width // heads

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(0.02 * rng.standard_normal(shape, np.float32))

    outputs = {"q": width, "k": kv_heads * size, "v": kv_heads * size, "o": width}
    shapes = {f"self_attn.{name}_proj": (n, width) for name, n in outputs.items()}
    shapes |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in shapes.items()}
    norms = [f"model.layers.{i}.{name}_layernorm" for i in range(layers) for name in ("input", "post_attention")]
    frozen = {name: normal(*shape) for name, shape in shapes.items()}
    frozen |= {name: normal(vocabulary, width) for name in ("model.embed_tokens", "lm_head")}
    frozen |= {name: jnp.ones(width) for name in (*norms, "model.norm")}
    adapters = {name: {"A": normal(rank, m), "B": normal(n, rank)} for name, (n, m) in shapes.items()}
    angles = np.tile(np.arange(length)[:, None, None] * 1e4 ** (-np.arange(0, size, 2) / size), 2).astype(np.float32)

    def rotate(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        return x * np.cos(angles) + jnp.concatenate([-second, first], -1) * np.sin(angles)

    def loss_fn(adapters: Any, batch: Any, key: Any, frozen: Any) -> jax.Array:
        def norm(name: str, x: jax.Array) -> jax.Array:
            return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * frozen[name]

        def project(name: str, x: jax.Array) -> jax.Array:
            return x @ frozen[name].T + 2 * (x @ adapters[name]["A"].T) @ adapters[name]["B"].T

        x = frozen["model.embed_tokens"][batch[0]]
        for layer in (f"model.layers.{i}" for i in range(layers)):
            h = norm(f"{layer}.input_layernorm", x)
            q, k, v = (project(f"{layer}.self_attn.{name}_proj", h).reshape(*x.shape[:2], -1, size) for name in "qkv")
            h = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
            x += project(f"{layer}.self_attn.o_proj", h.reshape(x.shape))
            h = norm(f"{layer}.post_attention_layernorm", x)
            h = jax.nn.silu(project(f"{layer}.mlp.gate_proj", h)) * project(f"{layer}.mlp.up_proj", h)
            x += project(f"{layer}.mlp.down_proj", h)
        return ju.softmax_cross_entropy(norm("model.norm", x) @ frozen["lm_head"].T, batch[1], "none")

    text = jnp.asarray(rng.integers(vocabulary, size=(rows, length + 1)))
    return (loss_fn, adapters, (text[:, :-1], text[:, 1:])), frozen
