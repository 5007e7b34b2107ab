"""The utils.py of a JAX project, written once."""

__version__ = "0.3.0"

from typing import TYPE_CHECKING as _TYPE_CHECKING

from .batches import (
    Grouped,
    Padded,
    auto_reshaping,
    broadcast,
    shard_batches,
    shuffled_batches,
    tf_to_numpy,
    unreplicate_and_get,
)
from .checkpoints import Checkpoints
from .config import AliasDict, Config, get_config, load_json, main_config, set_config, slurm_infos, validate_configs
from .federated import Client, dirichlet_partition, federated_grad, federated_round
from .flops import compute_flops, compute_flops_v2, count_flops, mfu
from .ghost import clipped_grad_sum, explain_clipping
from .grads import (
    Gradient,
    Loss,
    accumulate_gradient,
    clip_grads,
    clip_grads_by_norm,
    global_l2_clip,
    grad_update,
    mean_grad,
)
from .losses import (
    any_in,
    linear_cross_entropy,
    log_softmax_with_stop_grad_normalizing_constant,
    reduce_fn,
    softmax_cross_entropy,
    topk_correct,
)
from .privacy import (
    PrivacyPlan,
    PrivacyReport,
    compute_epsilon,
    plan_privacy,
    poisson_batches,
    privacy_report,
    private_grad,
    privatize_grad_hk,
)
from .pytree_io import load_pytree, save_pytree
from .reporting import Mean, TensorBoardWriter, load_history, log_summary, plot_history
from .results import SavedRun, compare_runs, load_run
from .runs import Run
from .rng import KeySequence, gumbel_softmax, rscope
from .showing import fails, warns
from .supervised import (
    bce_loss_hk,
    hinge_loss_hk,
    l2_loss_hk,
    linear_svm_classify,
    logreg_classify,
    multiclass_classify,
    regression_pred,
    sce_loss_hk,
)
from .training import (
    TrainState,
    ema_params,
    evaluate,
    fit,
    get_cosine_lr_schedule,
    init_state,
    make_step,
    plateaued,
    predict,
    repeat_epochs,
    track_ema,
)
from .trees import (
    ema,
    flatten_haiku_tree,
    flatten_tree,
    from_bf16,
    global_l2_norm_sq,
    global_norm,
    model_add,
    model_add_scalar,
    model_average,
    model_concat,
    model_divide,
    model_flatten,
    model_multiply,
    model_multiply_scalar,
    model_sqrt,
    model_subtract,
    model_unflatten,
    model_zeros_like,
    npify,
    num_params,
    recover_tree,
    split_tree,
    stack_trees,
    summarize,
    tf1_ema,
    to_bf16,
    unstack_tree,
)
from .weights import export_weights, import_weights, load_haiku_file, load_weights

if _TYPE_CHECKING:
    from .config import BaseParser
else:
    # BaseParser is made on first use, because importing pydantic takes as long as all the rest.
    def __getattr__(name: str) -> type:
        if name != "BaseParser":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .config import BaseParser

        return BaseParser

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AliasDict",
    "BaseParser",
    "Checkpoints",
    "Client",
    "Config",
    "Gradient",
    "Grouped",
    "KeySequence",
    "Loss",
    "Mean",
    "Padded",
    "PrivacyPlan",
    "PrivacyReport",
    "Run",
    "SavedRun",
    "TensorBoardWriter",
    "TrainState",
    "accumulate_gradient",
    "any_in",
    "auto_reshaping",
    "bce_loss_hk",
    "broadcast",
    "clip_grads",
    "clip_grads_by_norm",
    "clipped_grad_sum",
    "compare_runs",
    "compute_epsilon",
    "compute_flops",
    "compute_flops_v2",
    "count_flops",
    "dirichlet_partition",
    "ema",
    "ema_params",
    "evaluate",
    "explain_clipping",
    "export_weights",
    "fails",
    "federated_grad",
    "federated_round",
    "fit",
    "flatten_haiku_tree",
    "flatten_tree",
    "from_bf16",
    "get_config",
    "get_cosine_lr_schedule",
    "global_l2_clip",
    "global_l2_norm_sq",
    "global_norm",
    "grad_update",
    "gumbel_softmax",
    "hinge_loss_hk",
    "import_weights",
    "init_state",
    "l2_loss_hk",
    "linear_cross_entropy",
    "linear_svm_classify",
    "load_haiku_file",
    "load_history",
    "load_json",
    "load_pytree",
    "load_run",
    "load_weights",
    "log_softmax_with_stop_grad_normalizing_constant",
    "log_summary",
    "logreg_classify",
    "main_config",
    "make_step",
    "mean_grad",
    "mfu",
    "model_add",
    "model_add_scalar",
    "model_average",
    "model_concat",
    "model_divide",
    "model_flatten",
    "model_multiply",
    "model_multiply_scalar",
    "model_sqrt",
    "model_subtract",
    "model_unflatten",
    "model_zeros_like",
    "multiclass_classify",
    "npify",
    "num_params",
    "plan_privacy",
    "plateaued",
    "plot_history",
    "poisson_batches",
    "predict",
    "privacy_report",
    "private_grad",
    "privatize_grad_hk",
    "recover_tree",
    "reduce_fn",
    "regression_pred",
    "repeat_epochs",
    "rscope",
    "save_pytree",
    "sce_loss_hk",
    "set_config",
    "shard_batches",
    "shuffled_batches",
    "slurm_infos",
    "softmax_cross_entropy",
    "split_tree",
    "stack_trees",
    "summarize",
    "tf1_ema",
    "tf_to_numpy",
    "to_bf16",
    "topk_correct",
    "track_ema",
    "unreplicate_and_get",
    "unstack_tree",
    "validate_configs",
    "warns",
]
