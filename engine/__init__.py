"""Class-incremental learning on a frozen Vision Transformer. The names here are imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.errors import NacreError
    from engine.inference import Prediction, Unreadable
    from engine.learner import Evaluation, Learner
    from engine.settings import Hardware, Settings

__all__ = ["Evaluation", "Hardware", "Learner", "NacreError", "Prediction", "Settings", "Unreadable"]

_MODULES = {
    "Evaluation": "learner",
    "Hardware": "settings",
    "Learner": "learner",
    "NacreError": "errors",
    "Prediction": "inference",
    "Settings": "settings",
    "Unreadable": "inference",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    return getattr(importlib.import_module(f"engine.{_MODULES[name]}"), name)
