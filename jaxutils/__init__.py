"""The utils.py of a JAX project, written once."""

__version__ = "0.3.0"

import types as _types
from typing import TYPE_CHECKING as _TYPE_CHECKING

from .batches import *
from .checkpoints import *
from .federated import *
from .flops import *
from .ghost import *
from .grads import *
from .losses import *
from .privacy import *
from .pytree_io import *
from .reporting import *
from .results import *
from .rng import *
from .runs import *
from .showing import *
from .supervised import *
from .training import *
from .trees import *
from .weights import *

if _TYPE_CHECKING:
    from .config import *
else:
    # A star would make `BaseParser`, and so import pydantic, which takes as long as all the rest.
    from . import config
    from .config import AliasDict, Config, get_config, load_json, main_config, set_config, slurm_infos, validate_configs

    __all__ = [name for name, x in globals().items() if name[0] != "_" and not isinstance(x, _types.ModuleType)]
    __all__ = sorted([*__all__, "BaseParser"])

    def __getattr__(name: str) -> type:
        if name != "BaseParser":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return config.BaseParser

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
