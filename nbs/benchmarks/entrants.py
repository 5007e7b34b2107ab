"""What the clipping benchmarks run on a model of `models.py`: gradients by several means, and whole steps."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax_privacy
import numpy as np
import optax
from models import Case

import jaxutils as ju

CLIP, KEY = 1.0, jax.random.key(0)


class Entrant:
    """A compiled gradient, and the temporary memory that it reserves."""

    def __init__(self, fn: Callable[[Any, Any], Any], case: Case) -> None:
        self.arguments = case[1:]
        self.compiled = jax.jit(fn).lower(*self.arguments).compile()
        self.memory = self.compiled.memory_analysis().temp_size_in_bytes

    def __call__(self) -> Any:
        return self.compiled(*self.arguments)


def _mean(case: Case) -> Callable[[Any, Any], jax.Array]:
    return lambda params, batch: case[0](params, batch, KEY).mean()


def ours(case: Case, microbatches: int = 1) -> Entrant:
    clipped = ju.clipped_grad_sum(case[0], CLIP, microbatches=microbatches)
    return Entrant(lambda params, batch: clipped(params, batch, KEY)[0], case)


def ordinary(case: Case) -> Entrant:
    return Entrant(jax.grad(_mean(case)), case)


def with_optax(case: Case) -> Entrant:
    def clipped(params: Any, batch: Any) -> Any:
        each = jax.vmap(jax.grad(_mean(case)), (None, 0))(params, jax.tree.map(lambda x: x[:, None], batch))
        return optax.per_example_global_norm_clip(jax.tree.leaves(each), CLIP)[0]

    return Entrant(clipped, case)


def with_jax_privacy(case: Case, microbatch_size: int | None) -> Entrant:
    return Entrant(jax_privacy.clipped_grad(_mean(case), l2_clip_norm=CLIP, microbatch_size=microbatch_size), case)


def check_equal(one: Entrant, other: Entrant) -> None:
    """Both give the same clipped sum. An accelerator multiplies float32 with fewer bits."""
    tolerance = 1e-3 if jax.default_backend() == "cpu" else 5e-2
    chex.assert_trees_all_close(jax.tree.leaves(one()), jax.tree.leaves(other()), atol=tolerance * CLIP)


class Step:
    """A compiled step that donates its state, as `fit` does. A private batch has no filler."""

    def __init__(
        self,
        case: Case,
        optimizer: optax.GradientTransformation,
        private: bool,
        frozen: Any = None,
        microbatches: int = 1,
    ) -> None:
        loss_fn, params, batch = case
        grad_fn, rows = ju.mean_grad(loss_fn, microbatches=microbatches), len(batch[0])
        if private:
            # A draw of all the rows. It would be padded to a multiple of 8, so a smaller batch is made by hand.
            plan = ju.plan_privacy(rows, rows, 1000, noise_mult=30.0, delta=1e-6, seed=0 if rows % 8 else None)
            batch = ju.Padded(batch, np.ones(rows, bool)) if rows % 8 else ju.poisson_batches(batch, plan)(0)
            grad_fn, batch = ju.private_grad(loss_fn, plan, CLIP, microbatches=microbatches), jax.device_put(batch)
        params, frozen = jax.tree.map(jax.numpy.copy, (params, frozen))
        self.state, self.batch = ju.init_state(params, optimizer, model_state=frozen), batch
        self.step = jax.jit(ju.make_step(grad_fn, optimizer), donate_argnums=0)

    def __call__(self) -> Any:
        self.state = self.step(self.state, self.batch)[0]
        return self.state

    def memory(self) -> int:
        """The temporary memory that the step reserves."""
        return self.step.lower(self.state, self.batch).compile().memory_analysis().temp_size_in_bytes
