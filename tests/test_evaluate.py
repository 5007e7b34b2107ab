"""Evaluation is exact, compiles once and keeps nothing alive."""

import gc
import os
import subprocess
import sys
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from line_fitting import DATA, compilations, loss_fn

import jaxutils as ju

pytestmark = pytest.mark.usefixtures("quick_compile")
PARAMS = {"w": np.ones(8, np.float32), "b": 0.5}


def expected(weights=DATA["weight"]):
    error = DATA["x"] @ PARAMS["w"] + 0.5 - DATA["y"]
    means = {"loss": np.average(error**2, weights=weights), "distance": np.average(abs(error), weights=weights)}
    return pytest.approx(means, rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 7, 50, 256])
def test_any_batch_size_gives_the_weighted_mean(batch_size):
    found = ju.evaluate(loss_fn, PARAMS, DATA, batch_size)
    assert found == expected() and list(found) == ["loss", "distance"] and type(found["loss"]) is float


def test_a_leaf_that_is_no_array_is_named():
    with pytest.raises(TypeError, match="params leaf 'activation' must be an array"):
        ju.evaluate(loss_fn, PARAMS | {"activation": jax.nn.relu}, DATA)


def test_padded_rows_do_not_count():
    mask = np.arange(50) >= 9  # the first batch is all padding
    data = jax.tree.map(lambda x: np.where(mask, x.T, np.nan).T, DATA)
    assert ju.evaluate(loss_fn, PARAMS, ju.Padded(data, mask), 7) == expected(DATA["weight"] * mask)
    assert ju.evaluate(loss_fn, PARAMS, ju.Padded(data, np.zeros(50, bool)), 7) == {"loss": 0, "distance": 0}


def test_a_memory_map_works(tmp_path):
    np.save(tmp_path / "x.npy", DATA["x"])
    assert ju.evaluate(loss_fn, PARAMS, DATA | {"x": np.load(tmp_path / "x.npy", mmap_mode="r")}, 7) == expected()


def test_half_precision_losses_are_summed_wide():
    assert ju.evaluate(lambda p, x, key: x, None, jnp.full((1000, 3), 300, jnp.float16), 400) == {"loss": 300}


def test_keys_are_fixed_but_differ_between_batches():
    def draw(params, x, key, scale):
        return scale * x * jax.random.normal(key, x.shape)

    def mean(x, **options):
        return ju.evaluate(draw, None, np.float32(x), 1, model_state=2.0, **options)["loss"]

    assert mean([1, -1]) == mean([1, -1]) != 0
    assert mean([1, -1], key=jax.random.PRNGKey(1)) != mean([1, -1])


class Model:
    __hash__ = None

    def __init__(self):
        self.table = jnp.ones(8)

    def loss(self, params, batch, key, scale=1):
        return scale * loss_fn(params, batch, key).values * self.table[0]


def test_it_compiles_once_for_a_function_and_its_shapes():
    model, data = Model(), jax.device_put(DATA)
    with compilations() as compiled:
        once = ju.evaluate(partial(model.loss, scale=1), PARAMS, data, 7)
        assert len(compiled) == 2  # for batches of 7 rows, and for the last one
        ju.evaluate(partial(model.loss, scale=1), PARAMS | {"b": 2.0}, jax.tree.map(lambda x: x[:29], DATA), 7)
        assert len(compiled) == 2
    assert ju.evaluate(partial(model.loss, scale=2), PARAMS, data, 7)["loss"] == pytest.approx(2 * once["loss"])


@pytest.mark.parametrize("wrap", [lambda m: m.loss, lambda m: lambda *args: m.loss(*args)])
def test_it_keeps_neither_the_function_nor_its_arrays_alive(wrap):
    model = Model()
    references = weakref.ref(model), weakref.ref(model.table)
    ju.evaluate(wrap(model), PARAMS, DATA)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_it_sees_whatever_has_changed():
    model, x = Model(), np.ones(2)

    def loss(params, x, key):
        return x * params[model.name] * model.table[0] * model.scale + model.host[0]

    vars(model).update(name="a", scale=1, host=np.zeros(1))
    found = []
    for change in ({}, {"name": "b"}, {"scale": 5}, {"table": jnp.full(8, 2.0)}, {"host": np.ones(1)}):
        vars(model).update(change)
        found.append(ju.evaluate(loss, {"a": 1.0, "b": 3.0}, x)["loss"])
    assert found == [1, 3, 15, 30, 31]


def test_a_loader_is_exact_and_each_size_compiles_once():
    def loader(rows):
        return (jax.tree.map(lambda x, i=i: x[i : min(i + 16, rows)], DATA) for i in range(0, rows, 16))

    ju.evaluate(lambda *args: loss_fn(*args), PARAMS, loader(18))
    with compilations() as compiled:
        assert ju.evaluate(lambda *args: loss_fn(*args), PARAMS, loader(50)) == expected()
    assert compiled == []


def test_memory_does_not_grow_with_the_batches():
    alive = []
    ju.evaluate(loss_fn, PARAMS, (alive.append(len(jax.live_arrays())) or DATA for _ in range(30)))
    assert alive[-1] <= alive[10]


@pytest.mark.parametrize("shape", [None, pytest.param((4,), marks=pytest.mark.slow)])
def test_predict_keeps_the_order_and_drops_the_padding(shape):
    x, mesh = np.arange(12, dtype=np.float32), shape and jax.make_mesh(shape, ("data",))
    users = ju.Grouped(x.reshape(6, 2), (x % 3 > 0).reshape(6, 2))
    for data, rows in [(x, x), (ju.Padded(x, x % 3 > 0), x[x % 3 > 0]), (users, x[x % 3 > 0])]:
        found = ju.predict(lambda p, x, key, s: {"y": p * x + s}, 2.0, data, 5, model_state=1.0, mesh=mesh)
        assert found["y"].tolist() == (2 * rows + 1).tolist()
        assert ju.evaluate(lambda p, x, key: x, None, data, 5, mesh=mesh)["loss"] == pytest.approx(rows.mean())


@pytest.mark.parametrize(
    "kind", [None, pytest.param(jax.sharding.AxisType.Auto, marks=pytest.mark.slow), jax.sharding.AxisType.Explicit]
)
def test_the_function_sees_no_filler(kind):
    x, mesh = np.arange(12, dtype=np.float32), kind and jax.make_mesh((4,), ("data",), (kind,))
    users = ju.Grouped(x.reshape(4, 3), x.reshape(4, 3) != 5)
    plain = [28] * 8 + [38] * 4
    for data, size, sums in [
        (x, 8, plain),
        (x, 7, [21] * 7 + [45] * 5),
        (ju.Padded(x, x % 2), 4, [16] * 4 + [20] * 2),
        (ju.Padded(users, np.arange(4) > 0), 6, [37] * 6 + [21] * 2),
        (iter([ju.Padded(x, x < 3), ju.Padded(x, x < 0), x[:5]]), 2, [3] * 3 + [10] * 5),
    ]:
        assert ju.predict(lambda p, x, key: 0 * x + x.sum(), None, data, size, mesh=mesh).tolist() == sums


def test_a_draw_is_a_padded_batch():
    draw = ju.poisson_batches(np.arange(50.0), ju.plan_privacy(50, 25, 1, noise_mult=1.0, delta=1e-5))(0)
    rows, mask = draw
    for data in (draw, iter([draw])):
        assert ju.predict(lambda p, x, key: x, None, data).tolist() == rows[np.asarray(mask)].tolist()
    assert jax.jit(ju.mean_grad(lambda w, x, key: w * x))(1.0, draw, None).grads == pytest.approx(
        rows[np.asarray(mask)].mean()
    )


def test_no_real_row_gives_no_predictions():
    found = ju.predict(lambda p, x, key: {"y": x}, None, ju.Grouped(np.ones((2, 3, 4)), np.zeros((2, 3))))
    assert found["y"].shape == (0, 4)


def test_a_wide_integer_is_refused_only_if_it_is_read():
    data = {"time": np.array([1, 5_000_000_000]), "x": np.ones(2)}
    with pytest.raises(ValueError, match="data leaf 'time'"):
        ju.predict(lambda p, batch, key: batch["time"], None, data, 1)
    with pytest.raises(ValueError, match="model_state leaf 'time'"):
        ju.evaluate(lambda p, batch, key, state: state["time"], None, data, model_state=data)
    assert ju.evaluate(lambda p, batch, key, state: batch["x"], None, data, 1, model_state=data) == {"loss": 1}


def test_compute_dtype_casts_parameters_and_rows():
    found = ju.predict(lambda w, x, key: w * x, np.float32(1), np.ones(2, np.float32), compute_dtype=jnp.bfloat16)
    assert found.dtype == jnp.bfloat16


STALE = """
import jax, numpy as np, jaxutils as ju
for value in (1, 2):
    table = np.full(300, value, np.float32)
    for frozen in (jax.jit(lambda x: x @ table), lambda x: x @ table):
        assert ju.predict(lambda p, x, key: frozen(x), None, np.ones((1, 300), np.float32)) == 300 * value
"""


def test_it_never_runs_with_another_function_s_constants():
    env = os.environ | {"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1"}  # the default from JAX 0.12
    subprocess.run([sys.executable, "-c", STALE], env=env, check=True)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="data leaf 'y' has 3 rows"):
        ju.evaluate(loss_fn, PARAMS, DATA | {"y": DATA["y"][:3]})
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        ju.evaluate(loss_fn, PARAMS, DATA, 0)
    with pytest.raises(ValueError, match="unreduced"):
        ju.evaluate(lambda p, x, key: x.mean(), None, np.ones(3))


class Tensor:
    "As PyTorch's: with a dtype that NumPy does not know."

    dtype = "torch.float32"

    def __init__(self, array):
        self.numpy, self.shape = lambda: array, array.shape
        self.detach = self.cpu = lambda: self

    def __getitem__(self, index):
        return Tensor(self.numpy()[index])


def test_another_framework_s_tensors():
    tensors = jax.tree.map(lambda x: Tensor(np.asarray(x)), DATA)
    assert ju.evaluate(loss_fn, PARAMS, tensors) == ju.evaluate(loss_fn, PARAMS, iter([tensors])) == expected()


def test_rows_of_different_lengths_name_their_leaf():
    with pytest.raises(TypeError, match=r"data leaf 'ids'.*pad"):
        ju.predict(lambda params, batch, key: batch["ids"], {}, {"ids": np.array([np.ones(2), np.ones(3)], object)})
