"""FLOP counts against arithmetic done by hand, and against convolutions that count their own taps."""

import itertools
from functools import partial
from types import SimpleNamespace
from unittest import mock

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jaxutils as ju
from jaxutils.flops import _makers_peak, _measured_peak

N = 16
ONE = 2 * N**3


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def square(x):
    return x @ x


def repeat(fn, times):
    return lambda x: lax.scan(lambda h, _: (fn(h), None), x, length=times)[0]


def gradient(fn):
    return jax.value_and_grad(lambda x: fn(x).sum())


@jax.custom_vjp
def dear_backward(x):
    return x @ x


dear_backward.defvjp(lambda x: (x @ x, x), lambda x, g: (g @ x @ x @ x @ x,))


@jax.custom_jvp
def free_tangent(x):
    return x @ x


free_tangent.defjvps(lambda t, out, x: t)

PRODUCTS = {
    "einsum with a batch axis": (lambda x: jnp.einsum("bij,bjk->bik", jnp.stack([x, x]), jnp.stack([x, x])), 2),
    "integers": (lambda x: square(x.astype(jnp.int8)), 1),
    "unused result": (lambda x: (square(x), x)[1], 0),
    "unused result of a jit": (lambda x: jax.jit(lambda x: (square(x), square(x.T)))(x)[0], 1),
    "nested scans": (repeat(repeat(square, 3), 5), 15),
    "unrolled scan": (lambda x: lax.scan(lambda h, _: (h @ x, None), x, length=7, unroll=3)[0], 7),
    "empty scan": (repeat(square, 0), 0),
    "fori_loop of a fixed length": (lambda x: lax.fori_loop(0, 6, lambda i, h: h @ x, x), 6),
    "map in batches": (lambda x: lax.map(square, jnp.stack([x] * 5), batch_size=2), 5),
    "switch": (lambda x: lax.switch(x[0, 0].astype(int), [square, repeat(square, 4), jnp.sin], x), 4),
    "cond under vmap": (lambda x: jax.vmap(lambda x: lax.cond(x[0, 0] > 0, square, square, x))(x[None]), 2),
    "gradient": (gradient(square), 3),
    "gradient of a scan": (gradient(repeat(square, 4)), 12),
    "remat, forward": (jax.checkpoint(square), 1),
    "remat, gradient": (gradient(jax.checkpoint(lambda x: jnp.sin(x @ x))), 4),
    "remat that saves products": (
        gradient(jax.checkpoint(lambda x: jnp.sin(x @ x), policy=jax.checkpoint_policies.dots_saveable)),
        3,
    ),
    "custom_vjp, forward": (dear_backward, 1),
    "custom_vjp, gradient": (gradient(dear_backward), 5),
    "custom_jvp, forward": (free_tangent, 1),
    "custom_jvp, gradient": (gradient(free_tangent), 1),
    "forward mode": (lambda x: jax.jvp(square, (x,), (x,)), 3),
    "linear solve runs only its solver": (lambda x: lax.custom_linear_solve(lambda v: x @ v, x, lambda _, b: b @ x), 1),
    "custom root": (lambda x: lax.custom_root(lambda y: y - x, x, lambda f, y: y @ y, lambda g, y: y), 1),
    "search": (lambda x: jnp.searchsorted(square(x)[0], x), 1),
    "pmap": (lambda x: jax.pmap(square)(jnp.stack([x] * 4)), 4),
    "gradient of pmap": (gradient(lambda x: jax.pmap(square)(jnp.stack([x] * 2))), 6),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    program, products = PRODUCTS[name]
    count = ju.count_flops(program, shaped(N, N))
    assert count.matmul == products * ONE and count.uncounted == ()
    assert type(count.matmul) is type(count.total) is int
    assert sum(count.by_op.values()) == sum(count.by_scope.values()) == count.total >= count.matmul


def pool(x, init, op):
    return lax.reduce_window(x, init, op, (2, 2), (2, 2), "VALID")


ELEMENTS = {
    "elementwise": (lambda x: jnp.tanh(x) * 2 + x, 3),
    "broadcast": (lambda x: x[0] + x, 1),
    "complex": (lambda x: jnp.exp(x.astype(jnp.complex64)), 1),
    "relu": (jax.nn.relu, 1),
    "sum": (jnp.sum, 1),
    "argmax": (jnp.argmax, 1),
    "cumsum": (partial(jnp.cumsum, axis=0), 1),
    "general reduction": (lambda x: lax.reduce(x, 1.0, lambda a, b: a * b, (0,)), 1),
    "pooling": (lambda x: pool(x, -jnp.inf, lax.max), 1),
    "scatter-add": (lambda x: jnp.zeros((1000, N)).at[jnp.arange(N)].add(x), 1),
    "moving data": (lambda x: jnp.tile(jnp.pad(x.T, 1), 2)[::-1].reshape(-1)[jnp.arange(5)].astype(jnp.bfloat16), 0),
    "integers": (lambda x: (x.astype(int) * 3 + 1).sum(), 0),
}


@pytest.mark.parametrize("name", ELEMENTS)
def test_other_operations(name):
    program, per_element = ELEMENTS[name]
    count = ju.count_flops(program, shaped(N, N))
    assert (count.matmul, count.total, count.uncounted) == (0, per_element * N * N, ())


def test_while_counts_its_condition_once_more():
    def program(x):
        return lax.while_loop(lambda h: (h @ h)[0, 0] < 1, repeat(square, 2), x)

    assert [ju.count_flops(program, shaped(N, N), while_trips=n).matmul for n in (0, 5)] == [ONE, 16 * ONE]
    with pytest.raises(ValueError, match="while_trips"):
        ju.count_flops(jax.jit(repeat(program, 2)), shaped(N, N))
    with pytest.raises(ValueError, match="while_trips must be at least 0"):
        ju.count_flops(program, shaped(N, N), while_trips=-1)
    with pytest.raises(TypeError, match="while_trips"):
        ju.compute_flops_v2(program, [shaped(N, N)], while_trips=2.5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_counts_all_its_devices(axis_type):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"), axis_types=(axis_type,) * 2)

    def count(fn, spec, **options):
        x = jax.ShapeDtypeStruct((N, N), jnp.float32, sharding=jax.NamedSharding(mesh, spec))
        with jax.set_mesh(mesh):
            mapped = jax.shard_map(fn, in_specs=(spec, P()), out_specs=spec, **options)
            return ju.count_flops(mapped, x, shaped(N, N)).matmul

    inner = jax.shard_map(jnp.matmul, in_specs=P(), out_specs=P(), axis_names={"b"})
    assert count(jnp.matmul, P(("a", "b"))) == ONE
    assert count(jnp.matmul, P("a")) == 2 * ONE  # both devices along "b" do the same work
    assert count(jnp.matmul, P("a"), axis_names={"a"}) == ONE
    assert count(inner, P("a"), axis_names={"a"}) == 2 * ONE


def test_a_ragged_product_meets_one_expert_per_row():
    args = shaped(40, 8), shaped(5, 8, 6), shaped(5, dtype=jnp.int32)
    assert ju.count_flops(lax.ragged_dot, *args).matmul == 2 * 40 * 8 * 6
    both = jax.value_and_grad(lambda *args: lax.ragged_dot(*args).sum(), (0, 1))
    assert ju.count_flops(both, *args).matmul == 3 * 2 * 40 * 8 * 6


@settings(max_examples=40, deadline=None)
@given(*(st.integers(1, high) for high in (9, 4, 3, 3, 3)), st.integers(-1, 4), st.integers(0, 4))
def test_convolution_taps(size, kernel, stride, spread, dilation, low, high):
    # Lay out the padded input with 1 wherever a tap counts, and slide the window over it.
    counts = np.arange(-low, (size - 1) * spread + 1 + high) % spread == 0
    starts = range(0, len(counts) - (kernel - 1) * dilation, stride)
    assume(starts)
    taps = sum(int(counts[start + k * dilation]) for start in starts for k in range(kernel))

    def layer(x, w):
        return lax.conv_general_dilated(x, w, (stride,), [(low, high)], (spread,), (dilation,), feature_group_count=2)

    args = shaped(3, 4, size), shaped(10, 2, kernel)
    assert ju.count_flops(layer, *args).matmul == 2 * 3 * 10 * 2 * taps


def convolution(strides=(1, 1), **options):
    return partial(lax.conv_general_dilated, window_strides=strides, padding="SAME", **options)


CONVOLUTIONS = {  # on an input (2, 8, 12, 12): the layer, its kernel, and its multiply-adds for one example
    "plain": (convolution(), (6, 8, 3, 3), 144 * 6 * 8 * 9),
    "strided": (convolution((2, 3)), (6, 8, 3, 3), 6 * 4 * 6 * 8 * 9),
    "strided 1x1": (convolution((2, 2)), (6, 8, 1, 1), 36 * 6 * 8),
    "dilated": (convolution(rhs_dilation=(2, 3)), (6, 8, 3, 3), 144 * 6 * 8 * 9),
    "strided and dilated": (convolution((2, 2), rhs_dilation=(2, 2)), (6, 8, 3, 3), 36 * 6 * 8 * 9),
    "grouped": (convolution((2, 2), feature_group_count=2), (6, 4, 3, 3), 36 * 6 * 4 * 9),
    "depthwise": (convolution(feature_group_count=8), (8, 1, 5, 5), 144 * 8 * 25),
    "transposed": (
        partial(lax.conv_transpose, strides=(2, 2), padding="SAME", dimension_numbers=("NCHW", "OIHW", "NCHW")),
        (6, 8, 3, 3),
        144 * 6 * 8 * 9,
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_each_gradient_of_a_convolution_costs_what_the_layer_does(name):
    layer, kernel, multiply_adds = CONVOLUTIONS[name]
    x, w = shaped(2, 8, 12, 12), shaped(*kernel)
    programs = [layer, *(jax.grad(lambda x, w: layer(x, w).sum(), argument) for argument in (0, 1))]
    assert [ju.count_flops(program, x, w).matmul for program in programs] == [2 * 2 * multiply_adds] * 3
    assert ju.count_flops(jax.vmap(programs[2], (0, None)), shaped(3, *x.shape), w).matmul == 3 * 4 * multiply_adds


def kernel_call(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] @ x_ref[...]

    return pallas.pallas_call(kernel, out_shape=shaped(N, N), grid=(3,), interpret=True)(x)


OPAQUE = {
    "pure_callback": lambda x: jax.pure_callback(np.sin, shaped(N, N), x),
    "ffi_call": lambda x: jax.ffi.ffi_call("my_kernel", shaped(N, N))(x),
    "pallas_call": kernel_call,
    "cholesky": jnp.linalg.cholesky,
    "fft": lambda x: jnp.fft.fft(x).real,
}


@pytest.mark.parametrize("name", OPAQUE)
def test_opaque_calls_are_named_even_in_a_cheap_branch(name):
    def program(x):
        return lax.cond(x[0, 0] > 0, square, OPAQUE[name], x)

    count = ju.count_flops(program, shaped(N, N))
    assert count.uncounted == (name,) and count.matmul == ONE and name in str(count)
    with pytest.raises(ValueError, match=name):
        ju.compute_flops_v2(program, [shaped(N, N)])


@pytest.mark.parametrize(
    "wrap", [jax.jit, lambda f: jax.jit(jax.checkpoint(f)), lambda f: jax.jit(lambda x: lax.cond(x[0, 0] > 0, f, f, x))]
)
def test_a_reused_program_is_counted_once(wrap):
    def twice(f):
        return wrap(lambda x: f(f(x)))

    nested = jax.named_scope("inner")(lambda x: x @ x)
    for _ in range(24):
        nested = twice(nested)
    assert ju.count_flops(jax.named_scope("outer")(nested), shaped(N, N)).by_scope == {"outer/inner": 2**24 * ONE}


def test_scopes_nest_through_calls_and_gradients():
    def program(x):
        with jax.named_scope("<outer>"):
            return repeat(jax.jit(jax.named_scope("inner")(square)), 2)(x)

    assert ju.count_flops(program, shaped(N, N)).by_scope == {"<outer>/inner": 2 * ONE}
    count = ju.count_flops(gradient(program), shaped(N, N))
    assert count.by_scope["<outer>/inner"] >= 6 * ONE
    assert "&lt;outer&gt;" in count._repr_html_()


def test_a_training_step_of_a_haiku_network_has_nothing_uncounted():
    def forward(x):
        x = hk.max_pool(hk.LayerNorm(-1, True, True)(hk.Conv2D(4, 3)(x)), (2, 2, 1), (2, 2, 1), "VALID")
        return hk.Linear(10, name="head")(hk.dropout(hk.next_rng_key(), 0.1, hk.Flatten()(jax.nn.gelu(x))))

    model, key, x = hk.transform(forward), jax.random.key(0), shaped(5, 8, 8, 1)
    loss = jax.grad(lambda p, x, y: ju.softmax_cross_entropy(model.apply(p, key, x), y))
    count = ju.count_flops(loss, jax.eval_shape(model.init, key, x), x, shaped(5, dtype=jnp.int32))
    assert count.matmul == 2 * 5 * (2 * 64 * 4 * 9 + 3 * 64 * 10)
    assert count.uncounted == () and any("head" in scope for scope in count.by_scope)


def test_a_whole_step_with_the_fused_loss():
    def loss_fn(w, batch, key):
        return ju.linear_cross_entropy(batch[0] + jax.random.normal(key, batch[0].shape), w, batch[1])

    optimizer = optax.adamw(1e-3)
    state = jax.eval_shape(lambda w: ju.init_state(w, optimizer), shaped(32, 4096))
    step = ju.make_step(ju.mean_grad(loss_fn, microbatches=2), optimizer)
    count = ju.count_flops(step, state, (shaped(1024, 32), shaped(1024, dtype=jnp.int32)))
    # The logits, the logits again in the backward pass, and the weight's gradient. The input needs none.
    assert count.matmul == 3 * 2 * 1024 * 32 * 4096 and count.uncounted == ()


def test_arguments_that_are_not_arrays_pass_through():
    model = eqx.filter_eval_shape(eqx.nn.MLP, 4, 2, 8, 1, key=jax.random.key(0))
    count = ju.count_flops(lambda model, x, on: (model(x) if on else x, "text"), model, np.ones(4), True)
    assert count.matmul == 2 * (4 * 8 + 8 * 2)


def test_huge_shapes_are_counted_exactly_and_nothing_compiles(caplog):
    n = 2**21 + 1
    with jax.log_compiles():
        count = ju.count_flops(repeat(square, 1001), shaped(n, n))
    assert count.total == 1001 * 2 * n**3 and "Compiling" not in caplog.text
    assert ju.mfu(count.total, 2, peak=count.total) == 0.5


@pytest.mark.parametrize(
    ("kind", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989.5),
        ("NVIDIA H100 PCIe", 756.5),
        ("Tesla V100-PCIE-16GB", 112),
        ("NVIDIA L4", 121),
        ("NVIDIA GH200 480GB", 989.5),
        ("NVIDIA A10G", 70),
        ("NVIDIA A10", 125),
        ("NVIDIA B300 SXM6 AC", 2250),
        ("NVIDIA GB300", 2500),
        ("TPU v2", 22.5),
        ("TPU v3", 61.5),
        ("TPU7x", 1153.5),
        ("TPU8t", 996.1),
        ("TPU8i", 550.5),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("cpu", None),
    ],
)
def test_makers_peaks(kind, tflops):
    assert _makers_peak(kind) == (tflops and tflops * 1e12)


def test_mfu_adds_up_accelerators(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(platform="tpu", device_kind="TPU v4")])
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    assert ju.mfu(275e12, 0.5) == pytest.approx(0.25)


@pytest.mark.filterwarnings("error")
def test_mfu_measures_a_cpu_once_even_inside_a_mesh(caplog):
    _measured_peak.cache_clear()
    with jax.set_mesh(jax.make_mesh((4,), ("data",))), caplog.at_level("INFO", "jaxutils"):
        share = ju.mfu(1e9, 1.0)
        assert share == ju.mfu(2e9, 2.0) == pytest.approx(1e9 / _measured_peak(jax.devices()[0]))
    assert sum("measured one" in message for message in caplog.messages) == 1


def test_mfu_warns_once_that_it_measured_an_unknown_accelerator(monkeypatch):
    device = mock.Mock(platform="gpu", device_kind="NVIDIA Z1")
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(jax, "device_put", lambda x, device: x[:2, :2])
    monkeypatch.setattr("jaxutils.flops.time", SimpleNamespace(perf_counter=itertools.count().__next__))
    with pytest.warns(UserWarning, match="'NVIDIA Z1', so it measured one.*peak=") as caught:
        assert ju.mfu(2 * 1024**3 * jax.device_count(), 2) == ju.mfu(1024**3 * jax.device_count(), 1) == 0.5
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("arguments", [(-1, 1, 1), (1, 0, 1), (1, 1, 0), (float("nan"), 1, 1), (1, float("inf"), 1)])
def test_mfu_refuses_impossible_figures(arguments):
    with pytest.raises(ValueError, match="must be finite and"):
        ju.mfu(*arguments)


def test_work_is_not_lost_with_a_result_that_is_no_leaf():
    def in_place(model):
        model["w"] = model["w"] @ model["w"]

    assert ju.compute_flops_v2(in_place, [{"w": jnp.ones((4, 4))}]) == 64
    with pytest.raises(ValueError, match="SimpleNamespace"):
        ju.compute_flops_v2(lambda x: SimpleNamespace(logits=x @ x), [jnp.ones((4, 4))])


def test_a_private_gradient_is_counted_whole():
    plan = ju.plan_privacy(8, 4, 2, noise_mult=1.0, delta=1e-5, seed=0)
    grad_fn, draw = ju.private_grad(lambda w, x, key: x @ w, plan, 1.0), ju.poisson_batches(np.ones((8, 2)), plan)(0)
    assert ju.count_flops(grad_fn, jnp.ones(2), draw, jax.random.key(0)).uncounted == ()
