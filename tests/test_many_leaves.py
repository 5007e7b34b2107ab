"""The work for a tree grows in line with its leaves. Equations are counted, and nothing is timed."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

import jaxutils as ju
from jaxutils._core.leaves import all_finite

REDUCTIONS = {
    "global_norm": ju.global_norm,
    "global_l2_norm_sq": ju.global_l2_norm_sq,
    "clip_grads_by_norm": lambda tree: ju.clip_grads_by_norm(tree, 1.0),
    "all_finite": all_finite,
}


def small_leaves(count):
    return [jax.ShapeDtypeStruct((i % 3, 2), [jnp.float32, jnp.bfloat16][i % 2]) for i in range(count)]


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_small_leaves_share_their_reductions_and_no_equation_takes_them_all(name):
    eqns = list(equations(jax.make_jaxpr(REDUCTIONS[name])(small_leaves(640)).jaxpr))
    counts = collections.Counter(eqn.primitive.name for eqn in eqns)
    assert counts["reduce_sum"] + counts["reduce_and"] <= 30
    assert not any(eqn.primitive.name in ("add", "and") and not eqn.outvars[0].aval.shape for eqn in eqns)  # a chain
    assert max(len(eqn.invars) for eqn in eqns if eqn.primitive.name in ("concatenate", "cond")) <= 70


def test_large_leaves_are_not_joined_and_no_branch_takes_them_all():
    eqns = list(equations(jax.make_jaxpr(ju.global_norm)([jax.ShapeDtypeStruct((200, 200), "float32")] * 200).jaxpr))
    assert max(eqn.outvars[0].aval.size for eqn in eqns if eqn.primitive.name == "concatenate") <= 64
    assert max(len(eqn.invars) for eqn in eqns if eqn.primitive.name == "cond") <= 70


def test_the_gradient_of_a_norm_cuts_no_run_apart():
    eqns = equations(jax.make_jaxpr(jax.grad(ju.global_norm))([np.ones(3, np.float32)] * 128).jaxpr)
    assert all(var.aval.size == 1 for eqn in eqns if eqn.primitive.name == "split" for var in eqn.outvars)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda tree: ju.clip_grads(tree, 0.5), 0.5),
        (lambda tree: ju.global_l2_clip(tree, len(tree) ** 0.5), 0.5),
        (lambda tree: ju.model_add(tree, tree), 4),
        (lambda tree: ju.model_average([tree, ju.model_multiply_scalar(tree, 3)]), 4),
        (lambda tree: ju.ema(tree, ju.model_sqrt(tree), 0.0, 0), 2**0.5),
        (lambda tree: ju.model_unflatten(3 * ju.model_flatten(tree), tree), 6),
    ],
)
def test_an_eager_call_compiles_no_program_for_the_whole_of_a_large_tree(call, expected, caplog):
    with jax.log_compiles():
        found = call([jnp.full(4, 2.0)] * 520)
    assert_allclose(np.array(found), expected, rtol=1e-5)
    compiled = [line for line in caplog.messages if line.startswith("Compiling")]
    assert all(line.count("float32[4]") <= 64 for line in compiled)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_runs_of_leaves_share_one_scale(size):
    tree = [np.full(2**14 + 1, 0.0, np.float32)] * 64 + [np.float32([3 * size]), np.float32([4 * size])]
    assert_allclose(ju.global_norm(tree), 5 * size, rtol=1e-6)


def test_runs_may_vary_over_different_mesh_axes():
    def norm(own, shared):
        return ju.global_norm([own] + [shared] * 70)[None]

    mesh, rows = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data")
    each = jax.shard_map(norm, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
    assert_allclose(jax.jit(each)(np.arange(4.0), np.ones(1)), np.sqrt(70 + np.arange(4) ** 2), rtol=1e-6)
