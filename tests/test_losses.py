"""Cross-entropy, log-softmax and top-k against plain NumPy, and the losses that take a model."""

from functools import partial
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jaxutils as ju

log_policy = ju.log_softmax_with_stop_grad_normalizing_constant
RNG = np.random.default_rng(0)
LOGITS, LABELS = np.float32(RNG.normal(size=(4, 3, 7))), RNG.integers(0, 7, (4, 3))


class Linear:
    @staticmethod
    def apply(params, inputs):
        return inputs @ params


@given(
    arrays(np.float32, (4, 6), elements=st.sampled_from([-np.inf, -0.0, 0.0, 1.0, 2.0, np.inf])),
    arrays(np.int32, (4, 2), elements=st.integers(-2, 5)),
    st.integers(0, 23) | st.none(),
)
@pytest.mark.usefixtures("quick_compile")
def test_topk_is_a_stable_sort(logits, labels, nan_at):
    if nan_at is not None:
        logits.flat[nan_at] = np.nan
    order = np.argsort(-logits, axis=-1, kind="stable")
    for chosen in (labels, labels[:, 0]):
        found = ju.topk_correct(logits, chosen, topk=(1, 2, 6, 9))
        for k in (1, 2, 6, 9):
            hits = [np.isin(row[:k], label).any() for row, label in zip(order, chosen, strict=True)]
            assert_array_equal(found[f"top_{k}_acc"], hits & ~np.isnan(logits).any(-1))


@partial(jax.jit, static_argnums=2)
def both_derivatives(logits, labels, smoothing):
    loss = partial(ju.softmax_cross_entropy, labels=labels, reduction="mean", label_smoothing=smoothing)
    return jax.grad(loss)(logits), jax.jacfwd(loss)(logits)


@given(
    arrays(np.float32, (3, 5), elements=st.floats(-50, 50, width=32) | st.just(-np.inf)),
    arrays(np.int32, 3, elements=st.integers(-1, 4)),
    st.sampled_from([0.0, 0.25, 1.0]),
)
def test_cross_entropy_with_masked_classes(logits, labels, smoothing):
    rows = np.flatnonzero(labels >= 0)
    logits[rows, labels[rows]] = 1.0  # a label is never masked, but an ignored row may be masked entirely
    losses, gradient = np.zeros(3), np.zeros((3, 5))
    for i in rows:
        allowed = np.isfinite(logits[i])
        log_probs = np.float64(logits[i]) - np.logaddexp.reduce(np.float64(logits[i]))
        target = (1 - smoothing) * np.eye(5)[labels[i]] + smoothing * allowed / allowed.sum()
        losses[i], gradient[i] = -target[allowed] @ log_probs[allowed], np.exp(log_probs) - target
    assert_allclose(ju.softmax_cross_entropy(logits, labels, None, label_smoothing=smoothing), losses, 1e-5, 1e-5)
    for found in both_derivatives(logits, labels, smoothing):
        assert_allclose(found, gradient / max(len(rows), 1), atol=1e-5)


@pytest.mark.usefixtures("quick_compile")
def test_distributions_match_optax_in_both_gradients():
    def theirs(logits, labels):
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, 0.1)).mean()

    def ours(logits, labels):
        return ju.softmax_cross_entropy(logits, labels, "mean", label_smoothing=0.1)

    soft = jax.nn.softmax(LOGITS[::-1])
    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(LOGITS, soft) for f in (ours, theirs))
    chex.assert_trees_all_close(found, expected, rtol=1e-5, atol=1e-6)


def test_a_logit_made_by_log_of_zero_is_harmless_in_forward_mode():
    found = jax.jacfwd(lambda p: ju.softmax_cross_entropy(jnp.log(p), 0))(jnp.array([0.5, 0.5, 0.0]))
    assert_allclose(found, [-1, 1, 0])


def test_an_ignored_row_may_hold_anything():
    value, gradient = jax.value_and_grad(ju.softmax_cross_entropy)(
        jnp.full((2, 3), jnp.nan), np.array([-1, -9]), "mean"
    )
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int64"])
@pytest.mark.usefixtures("quick_compile")
def test_labels_of_any_integer_type(dtype):
    logits, labels = np.float32(np.arange(600).reshape(2, 300) % 128), np.array([127, 3], dtype)
    for wrap in (lambda f: f, jax.jit):
        assert wrap(ju.softmax_cross_entropy)(logits, labels) == ju.softmax_cross_entropy(logits, np.int32(labels))
        assert_array_equal(wrap(ju.topk_correct)(logits, labels)["top_1_acc"], [1, 0])


def test_a_traced_class_that_is_too_large_never_wraps_round():
    labels = np.array([2**32 - 1, 3], np.uint32)
    assert np.isnan(jax.jit(lambda y: ju.softmax_cross_entropy(jnp.zeros((2, 3)), y, None))(labels)).all()
    assert not jax.jit(ju.topk_correct)(jnp.zeros((2, 3)), labels)["top_5_acc"].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", pytest.param("float16", marks=pytest.mark.slow)])
def test_result_dtypes(dtype):
    def results(x, weight):
        return [
            ju.softmax_cross_entropy(x, LABELS, "mean", label_smoothing=0.1),
            ju.linear_cross_entropy(x, weight, LABELS),
            ju.reduce_fn(x, "sum"),
            log_policy(x),
            ju.sce_loss_hk(Linear, weight, (x, LABELS)),
            ju.l2_loss_hk(Linear, weight, (x, x)),
            ju.bce_loss_hk(Linear, weight, (x, x > 0)),
            ju.hinge_loss_hk(Linear, weight, (x, jnp.sign(x))),
        ]

    with jax.enable_x64(dtype == "float64"):
        x, weight = jax.ShapeDtypeStruct(LOGITS.shape, dtype), jax.ShapeDtypeStruct((7, 7), dtype)
        assert {found.dtype for found in jax.eval_shape(results, x, weight)} == {jnp.promote_types(dtype, "float32")}
        assert jax.eval_shape(ju.topk_correct, x, LABELS, LABELS > 2)["top_1_acc"].dtype == jnp.float32


def test_integers_are_neither_wrapped_nor_rounded():
    assert ju.reduce_fn(np.array([2**33, 2**33]), "mean") == 2.0**33
    assert not ju.any_in(np.array([[257]]), jnp.array([[256]], jnp.bfloat16)).any()


@pytest.mark.usefixtures("quick_compile")
def test_topk_masks():
    mask, plain = np.float32(LABELS % 3), ju.topk_correct(LOGITS, LABELS)["top_5_acc"]
    padded = np.where(mask > 0, LABELS, 255)  # a masked row may hold any label
    for given_mask in (mask, mask[..., None]):
        assert_array_equal(ju.topk_correct(LOGITS, padded, given_mask)["top_5_acc"], plain * mask)
    assert_array_equal(jax.jit(lambda m: ju.topk_correct(LOGITS, padded, m))(mask)["top_5_acc"], plain * mask)


def test_topk_under_vmap_and_grad():
    chex.assert_trees_all_equal(jax.vmap(jax.vmap(ju.topk_correct))(LOGITS, LABELS), ju.topk_correct(LOGITS, LABELS))
    assert not jax.grad(lambda x: ju.topk_correct(x, LABELS)["top_1_acc"].sum())(LOGITS).any()


def test_topk_makes_no_array_of_the_logits_size():
    shapes = jax.ShapeDtypeStruct((1024, 1000), "float32"), jax.ShapeDtypeStruct((1024,), "int32")
    assert jax.jit(ju.topk_correct).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 100_000


def test_log_softmax_hides_whatever_is_masked():
    x, where = jnp.array([[1.0, jnp.nan, 1.0], [0, 0, 0]]), np.array([[True, False, True], [False] * 3])
    values, pullback = jax.vjp(lambda x: log_policy(x, where=where), x)
    assert_allclose(np.exp(values), [[0.5, 0, 0.5], [0, 0, 0]])
    assert_array_equal(pullback(jnp.ones((2, 3)))[0], where)


@pytest.mark.parametrize("spec", [("data", None, "model"), pytest.param(("data",), marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.usefixtures("quick_compile")
def test_on_a_mesh(kind, spec):
    def results(logits, labels):
        loss = jax.value_and_grad(ju.softmax_cross_entropy)(logits, labels, "mean", label_smoothing=0.1)
        return loss, ju.topk_correct(logits, labels, labels > 1), log_policy(logits), ju.any_in(labels, labels[:, 0])

    mesh, logits, labels = jax.make_mesh((2, 2), ("data", "model"), (kind, kind)), LOGITS[..., :6], LABELS - 1
    placed = [
        jax.device_put(x, NamedSharding(mesh, PartitionSpec(*s))) for x, s in [(logits, spec), (labels, spec[:1])]
    ]
    with jax.set_mesh(mesh):
        found = jax.device_get(jax.jit(results)(*placed))
    chex.assert_trees_all_close(found, jax.jit(results)(logits, labels), atol=1e-6)


MODEL_LOSSES = {  # the model's outputs, and targets
    ju.l2_loss_hk: (1, [0.5, -2.0, 1.0]),
    ju.hinge_loss_hk: (1, [1, -1, -1]),
    ju.bce_loss_hk: (1, [1.0, 0.0, 0.3]),
    ju.sce_loss_hk: (3, [2, 0, 1]),
}


@pytest.mark.parametrize("loss", MODEL_LOSSES, ids=lambda f: f.__name__)
@pytest.mark.usefixtures("quick_compile")
def test_model_losses_agree_on_every_layout_of_a_batch(loss):
    outputs, targets = MODEL_LOSSES[loss]
    params, x, y = LOGITS[1].T[:, :outputs], LOGITS[0], np.array(targets)
    each = jax.jit(jax.vmap(lambda example: loss(Linear, params, example)))((x, y))
    whole = [(x, y), (x, y[:, None]), (x[None], y[None])]
    single = [(x[0], y[0]), (x[0], y[:1]), (x[:1], y[0]), (x[:1], y[:1]), (x[:1], y[:1, None])]
    found = jax.jit(lambda params: [loss(Linear, params, batch) for batch in whole + single])(params)
    assert_allclose(found, [np.mean(each)] * 3 + [np.asarray(each)[0]] * 5, rtol=1e-5)


def test_class_numbers_may_be_whole_floats_where_the_classic_helpers_took_them():
    assert ju.sce_loss_hk(Linear, np.eye(7), (LOGITS, 1.0 * LABELS)) == ju.sce_loss_hk(
        Linear, np.eye(7), (LOGITS, LABELS)
    )
    chex.assert_trees_all_equal(jax.jit(ju.topk_correct)(LOGITS, 1.0 * LABELS), ju.topk_correct(LOGITS, LABELS))


def test_bce_at_certain_and_even_odds():
    class Logits:
        @staticmethod
        def apply(params, inputs):
            return params

    logits, targets = jnp.array([jnp.inf, -jnp.inf, 0.0]), np.array([1, 0, 1])
    value, gradient = jax.jit(jax.value_and_grad(lambda x: ju.bce_loss_hk(Logits, x, (None, targets))))(logits)
    assert_allclose([value, *gradient], np.array([np.log(2), 0, 0, -0.5]) / 3, rtol=1e-6)


@pytest.mark.parametrize("predict", [ju.regression_pred, ju.linear_svm_classify, ju.logreg_classify])
@pytest.mark.parametrize("params", [np.ones((7, 1)), np.ones(7)], ids=["column", "vector"])
@pytest.mark.usefixtures("quick_compile")
def test_predictions_keep_the_batch_axis(predict, params):
    assert [predict(Linear, params, x).shape for x in (LOGITS[0], LOGITS[0, :1], LOGITS[0, 0])] == [(3,), (1,), ()]


EYE = np.eye(3, dtype=np.float32)
REFUSALS = [
    (ValueError, "labels.*4294967296", lambda: ju.softmax_cross_entropy(EYE, np.array([0, 1, 2**32]))),
    (ValueError, "labels.*float32", lambda: ju.softmax_cross_entropy(EYE, EYE[0])),
    (ValueError, "reduction", lambda: ju.softmax_cross_entropy(EYE, EYE, "average")),
    (ValueError, "label_smoothing", lambda: ju.softmax_cross_entropy(EYE, EYE, label_smoothing=1.5)),
    (ValueError, "logits", lambda: ju.softmax_cross_entropy(1.0, 0)),
    (TypeError, "labels", lambda: ju.softmax_cross_entropy(EYE, None)),
    (ValueError, "labels.*got 3", lambda: ju.topk_correct(EYE, np.array([0, 1, 3]))),
    (ValueError, "labels.*got 3", lambda: ju.topk_correct(EYE, np.array([0, 1, 3]), np.array([0, 1, 1]))),
    (ValueError, "labels.*whole", lambda: ju.topk_correct(EYE, np.array([0, 1, 0.5]))),
    (ValueError, "labels", lambda: ju.topk_correct(EYE, np.array([0, 1]))),
    (ValueError, "argmax", lambda: ju.topk_correct(EYE, np.int32(EYE))),
    (ValueError, "mask", lambda: ju.topk_correct(EYE, np.arange(3), EYE)),
    (TypeError, "topk", lambda: ju.topk_correct(EYE, np.arange(3), topk=5)),
    (ValueError, "prediction.*too large", lambda: ju.any_in(np.array([[2**32]]), np.array([[0]]))),
    (ValueError, "x.*too large", lambda: ju.reduce_fn(np.array([2**31]), "sum")),
    (TypeError, "x must", lambda: ju.reduce_fn("text", "sum")),
    (ValueError, "axis", lambda: log_policy(EYE, axis=2)),
    (ValueError, "targets", lambda: ju.l2_loss_hk(Linear, EYE, (EYE, EYE[0]))),
    (ValueError, "targets", lambda: ju.sce_loss_hk(Linear, EYE, (EYE, EYE))),
    (ValueError, "targets", lambda: jax.grad(ju.hinge_loss_hk, 1)(Linear, EYE[:, :1], (EYE, jnp.arange(3)))),
    (ValueError, "reg", lambda: ju.hinge_loss_hk(Linear, EYE[0], (EYE, np.ones(3)), -1.0)),
    (ValueError, "at least one example", lambda: ju.l2_loss_hk(Linear, EYE[0], (EYE[:0], np.ones(0)))),
    (TypeError, "batch", lambda: ju.l2_loss_hk(Linear, EYE, {"x": EYE, "y": EYE})),
]


@pytest.mark.parametrize(("error", "words", "call"), REFUSALS)
def test_refusals(error, words, call):
    with pytest.raises(error, match=words):
        call()


def test_numpy_integers_beyond_32_bits_do_not_wrap():
    counts = np.array([[2**32, 1, 2**31]])
    assert ju.topk_correct(counts, np.array([0]), topk=(1,))["top_1_acc"].tolist() == [1]
    assert ju.softmax_cross_entropy(counts, np.array([2])) == 2.0**31
    assert_allclose(ju.softmax_cross_entropy(np.zeros(2), np.array([2**32, 0])), 2**32 * np.log(2), rtol=1e-6)
    assert ju.linear_cross_entropy(np.zeros((1, 1)), np.zeros((1, 3)), np.array([2]), bias=counts[0]) == 2.0**31
    first = SimpleNamespace(apply=lambda params, pair: pair[0])
    assert ju.multiclass_classify(first, None, (np.eye(2), counts)).tolist() == [0, 1]
    with pytest.raises(ValueError, match="inputs leaf '0'"):
        ju.multiclass_classify(first, None, (counts, np.eye(2)))
    assert ju.reduce_fn(np.uint32([2**31, 2**31 - 1]), "sum") == np.uint32(2**32 - 1)
    with pytest.raises(ValueError, match="sums to 4294967296"):
        ju.reduce_fn(jnp.full(4, 2**30), "sum")
    with jax.enable_x64(), pytest.raises(ValueError, match="would wrap round in int64"):
        ju.reduce_fn([2**62, 2**62], "sum")


@pytest.mark.parametrize(
    "apply",
    [
        lambda inputs, params: inputs @ params,
        lambda *, inputs, params: inputs @ params,
        lambda params, train=False, inputs=None: inputs @ params,
        lambda variables, inputs: inputs @ variables,
        jax.jit(lambda inputs, params: inputs @ params),
        jax.vmap(lambda params, inputs: inputs @ params, (None, 0)),  # vmap would map over a keyword
    ],
)
def test_apply_gets_params_and_inputs_by_name_where_it_has_both(apply):
    model, params, inputs = SimpleNamespace(apply=apply), np.float32([[0, 1], [0, 0]]), np.float32([[1, 2], [3, 4]])
    assert ju.regression_pred(model, params, inputs).tolist() == [[0, 1], [0, 3]]
    assert ju.l2_loss_hk(model, params, (inputs, inputs @ params)) == 0
