"""The check of a private step: random programs with and without a leak, and the ways in which people write steps."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, PartitionSpec

import jaxutils as ju
from jaxutils._privacy.check import check_step

pytestmark = pytest.mark.usefixtures("quick_compile")

DATA, SGD, KEY = np.ones((100, 2), np.float32), optax.sgd(1.0), jax.random.key(0)
MESH = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
PLAN = ju.plan_privacy(100, 100, 1000, noise_mult=500.0, delta=1e-5)  # full batches have one padded size
BATCHES, STATE = ju.poisson_batches(DATA, PLAN), ju.init_state(jnp.zeros(2), SGD, KEY)


def loss_fn(w, x, key):
    return (x @ w - 1) ** 2


GRAD = ju.private_grad(loss_fn, PLAN, 1.0, report_loss=True)


def raw(w, draw):
    return (loss_fn(w, draw.batch, None) * draw.mask).sum()


def on_devices(fn, spec=None):
    return jax.shard_map(fn, mesh=MESH, in_specs=spec or PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)


def on_devices_once(fn):
    return fn if jax.sharding.get_abstract_mesh().manual_axes else on_devices(fn)  # JAX 0.12 refuses to nest them


def with_jvp(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda primals, tangents: jax.jvp(fn, primals, tangents))
    return custom


def with_vjp(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda x: jax.vjp(fn, x), lambda back, g: back(g))
    return custom


CALLS = {"jit": jax.jit, "remat": jax.checkpoint, "shard_map": on_devices_once, "jvp": with_jvp, "vjp": with_vjp}
PLACES = st.integers(0, 4)
PROGRAMS = st.recursive(
    st.tuples(st.sampled_from(["add", "swap", "custom derivative"]), PLACES, PLACES),
    lambda inner: st.one_of(
        st.tuples(st.just("then"), inner, inner),
        st.tuples(st.just("call"), st.sampled_from(list(CALLS)), inner),
        st.tuples(st.just("scan"), inner),
        st.tuples(st.just("while"), PLACES, inner),
        st.tuples(st.just("cond"), PLACES, inner, inner),
    ),
    max_leaves=6,
)


def execute(program, x):
    "Run a program on five numbers. Each comes out as a new array, so that JAX forwards none past a branch or loop."
    match program:
        case "add", i, j:
            x = [value + x[j] if place == i else value for place, value in enumerate(x)]
        case "swap", i, j:
            x = [x[{i: j, j: i}.get(place, place)] for place in range(5)]
        case "custom derivative", i, j:  # x[j] gets in through the backward pass alone
            custom = jax.custom_vjp(lambda a, b: a)
            custom.defvjp(lambda a, b: (a, b), lambda b, g: (g * b, g))
            x = [value + jax.grad(custom)(value, x[j]) if place == i else value for place, value in enumerate(x)]
        case "then", first, second:
            x = execute(second, execute(first, x))
        case "call", kind, body:
            x = CALLS[kind](lambda x: execute(body, x))(x)
        case "scan", body:
            x = lax.scan(lambda x, _: (execute(body, x), None), x, length=9)[0]
        case "while", i, body:
            x = lax.while_loop(lambda x: x[i] < 1, lambda x: execute(body, x), x)
        case "cond", i, first, second:
            x = lax.cond(x[i] < 1, lambda x: execute(first, x), lambda x: execute(second, x), x)
    return [jnp.sin(value) for value in x]


def spread(program, dirty):
    "The places that may hold raw data after a program, worked out from its description and not from its jaxpr."
    match program:
        case "add" | "custom derivative", i, j:
            return dirty | {i} if j in dirty else dirty
        case "swap", i, j:
            return {{i: j, j: i}.get(place, place) for place in dirty}
        case "then", first, second:
            return spread(second, spread(first, dirty))
        case "call", _, body:
            return spread(body, dirty)
        case "cond", i, first, second:
            return set(range(5)) if i in dirty else spread(first, dirty) | spread(second, dirty)
    for _ in range(5):
        dirty = dirty | spread(program[-1], dirty)
    return set(range(5)) if program[0] == "while" and program[1] in dirty else dirty


@pytest.mark.parametrize("examples", [40, pytest.param(200, marks=pytest.mark.slow)])
def test_random_steps_are_sorted_rightly(examples):
    verdicts, draw = [], BATCHES(0)

    @settings(max_examples=examples)
    @given(PROGRAMS, PROGRAMS, PLACES, PLACES, st.sampled_from(["state", "metric", "callback"]))
    def check(before, after, into_gradient, shown, where):
        def step(state, draw):
            x = execute(before, [raw(state.params, draw), *(state.params[0] + i for i in range(4))])
            noisy = GRAD(jnp.full(2, x[into_gradient]), draw, state.key).grads
            x = execute(after, [*x[:4], noisy.sum()])
            if where == "callback":
                jax.debug.callback(print, x[shown])
            params = state.params - noisy * (x[shown] if where == "state" else 1)
            return state._replace(params=params), {"x": x[shown]} if where == "metric" else {}

        dirty = spread(before, {0})
        verdicts.append(leaks := into_gradient in dirty or shown in spread(after, dirty - {4}))
        if leaks:
            with pytest.raises(ValueError, match="depends on the batch"):
                check_step(jax.jit(step), STATE, draw)
        else:
            assert check_step(jax.jit(step), STATE, draw) is not None

    check()
    assert 0.2 < np.mean(verdicts) < 0.8


def stepping(direction):
    def step(state, batch):
        return state._replace(step=state.step + 1, params=state.params - direction(state.params, batch)), {}

    return step


def noisy(w, draw, key=KEY):
    return GRAD(w, draw, key).grads


def printing_loss(w, x, key):
    jax.debug.print("{}", x)
    return x @ w


def through_a_ref(w, draw):
    ref = jax.new_ref(0.0)
    ref[...] = raw(w, draw)
    return noisy(w, draw) * ref[...]


REFUSED = {
    "loop": (lambda w, b: lax.fori_loop(0, 1, lambda _, w: noisy(w, b), w), "more than once"),
    "while": (lambda w, b: lax.while_loop(lambda w: w[0] < 1, lambda w: noisy(w, b), w), "more than once"),
    "vmap": (lambda w, b: jax.vmap(lambda k: noisy(w, b, k))(jax.random.split(KEY, 9)).mean(0), "vmap"),
    "derivative": (lambda w, b: jax.grad(lambda w: noisy(w, b).sum())(w), "derivative"),
    "a key for each device": (
        lambda w, b: on_devices(lambda w, b: noisy(w, b, jax.random.fold_in(KEY, lax.axis_index("data"))))(w, b),
        "more than once",
    ),
    "a part on each device": (
        lambda w, b: on_devices(noisy, (PartitionSpec(), PartitionSpec("data")))(w, b),
        "cut or stacked",
    ),
    "adaptive bound": (lambda w, b: ju.private_grad(loss_fn, PLAN, raw(w, b))(w, b, KEY).grads, "'params'"),
    "closure": (
        lambda w, b: ju.private_grad(lambda w, x, k: x @ w * raw(w, b), PLAN, 1.0)(w, b, KEY).grads,
        "'params'",
    ),
    "model_state": (
        lambda w, b: ju.private_grad(lambda w, x, k, s: (x - s) @ w, PLAN, 1.0)(w, b, KEY, b.batch.mean(0)).grads,
        "'params'",
    ),
    "key": (lambda w, b: noisy(w, b, jax.random.key(b.mask.sum())), "'params'"),
    "ticket": (lambda w, b: noisy(w, b) + jax.tree.leaves(b)[-1][0, 0], "'params'"),
    "skipping empty draws": (lambda w, b: lax.cond(b.mask.any(), noisy, lambda w, b: w, w, b), "'params'"),
    "reported loss": (lambda w, b: (lambda g: g.grads / g.metrics["loss"])(GRAD(w, b, KEY)), "report_loss"),
    "print in the loss": (lambda w, b: ju.private_grad(printing_loss, PLAN, 1.0)(w, b, KEY).grads, "callback"),
    "error_if": (lambda w, b: eqx.error_if(noisy(w, b), raw(w, b) > 9, "large"), "depends on the batch"),
    "ref": (through_a_ref, "depends on the batch"),
    "constant draw": (lambda w, b: noisy(w, BATCHES(7)), "constant"),
    "constant draw under jit": (lambda w, b: jax.jit(noisy)(w, BATCHES(7)), "own batch"),
    "float": (lambda w, b: noisy(w, b) * float(raw(w, b)), "cannot be traced"),
    "format": (lambda w, b: print(f"{raw(w, b):.2f}") or noisy(w, b), "cannot be traced"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_step_that_would_void_the_guarantee_is_refused(name, tmp_path):
    direction, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        ju.fit(stepping(direction), STATE, BATCHES, 2, run_dir=tmp_path)
    assert not ju.load_history(tmp_path)


def printing_the_result(w, draw):
    jax.debug.print("{}", grads := noisy(w, draw))
    return grads


SOUND = {
    "in either branch": lambda w, b: lax.cond(w[0] > 0, noisy, lambda w, b: -noisy(w, b), w, b),
    "in one branch": lambda w, b: lax.cond(w[0] > 0, noisy, lambda w, b: w, w, b),
    "remat": jax.checkpoint(noisy),
    "the same on every device": on_devices(noisy),
    "rows replaced": lambda w, b: noisy(w, b._replace(batch=2 * b.batch)),
    "an unused raw loss": lambda w, b: [raw(w, b), noisy(w, b)][1],
    "a print of the result": printing_the_result,
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_step_passes(name):
    assert check_step(jax.jit(stepping(SOUND[name])), STATE, BATCHES(0)) is not None


def test_a_map_over_the_whole_draw_is_refused_before_it_spends_a_step():
    for change in (lambda x: x[:, :-1] if x.ndim == 2 else x, lambda x: x[::-1]):

        def step(state, draw, change=change):
            return GRAD(state.params[: change(draw.batch).shape[1]], jax.tree.map(change, draw), KEY).grads, {}

        with pytest.raises(ValueError, match="changes the key"):
            check_step(jax.jit(step), STATE, BATCHES(0))


def test_a_second_draw_is_private_data_too():
    def direction(w, pair):
        return noisy(w, pair[1]) + raw(w, pair[0])

    with pytest.raises(ValueError, match="'params'"):
        ju.fit(stepping(direction), STATE, lambda i: (BATCHES(0), BATCHES(1)), 1)


def test_make_step_checks_a_gradient_function_of_one_s_own_also_under_jit():
    def grad_fn(w, draw, key):
        return ju.Gradient(noisy(w, draw), {"rows": draw.mask.sum()})

    for wrap in (jax.jit, lambda step: step):
        with pytest.raises(ValueError, match="metric 'rows'"):
            wrap(ju.make_step(grad_fn, SGD))(STATE, BATCHES(0))
    with pytest.raises(ValueError, match="metric 'rows'"):
        ju.fit(ju.make_step(grad_fn, SGD), STATE, BATCHES, 1)


@pytest.mark.parametrize("bands", [1, 2])
def test_a_plain_step_may_carry_wide_integers_that_it_does_not_read(bands):
    plan = ju.plan_privacy(8, 1, 4, noise_mult=9.0, delta=1e-5, bands=bands)
    batches = ju.poisson_batches({"x": np.ones(8, np.float32), "id": np.full(8, 2**40)}, plan)

    def reading(name):
        grad_fn = ju.private_grad(lambda w, rows, key: w[0] * rows[name], plan, 1.0)
        return stepping(lambda w, draw: grad_fn(w, draw, KEY).grads)

    with pytest.raises(ValueError, match="batch.id"), ju.Run(STATE, 1) as run:
        for i in run:
            run.apply(reading("id"), batches(i))
    assert ju.fit(reading("x"), STATE, batches, 1)[0].step == 1


def test_text_and_numpy_leaves_that_a_private_step_leaves_alone_pass_through():
    def step(state, draw):
        return state | {"w": state["w"] - noisy(state["w"], draw)}, {}

    given = {"w": jnp.zeros(2), "name": "first", "visits": np.full(2, 2**40), "ids": np.array(["a"]), "round": 3}
    with ju.Run(given, 2) as run:
        for i in run:
            run.apply(step, BATCHES(i))
            run.state["visits"] += 1
    assert (run.state["name"], run.state["ids"], type(run.state["round"])) == ("first", ["a"], int)
    assert run.state["visits"].tolist() == [2**40 + 2] * 2 and run.state["w"].any()


def test_the_program_that_was_checked_is_the_one_that_runs():
    calls = []

    def fickle(w, draw):
        calls.append(1)
        return noisy(w, draw) if len(calls) == 1 else jnp.full(2, jnp.nan) * raw(w, draw)

    with jax.disable_jit():
        state, _ = ju.fit(stepping(fickle), STATE, BATCHES, 3)
    assert len(calls) == 1 and np.isfinite(state.params).all()
