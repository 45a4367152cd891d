"""Class-incremental learning on a frozen Vision Transformer. The names here are imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.errors import NacreError
    from engine.model.inference import Prediction, Unreadable
    from engine.model.learner import Evaluation, Learner
    from engine.settings import Hardware, Settings

__all__ = ["Evaluation", "Hardware", "Learner", "NacreError", "Prediction", "Settings", "Unreadable"]

_MODULES = {
    "Evaluation": "model.learner",
    "Hardware": "settings",
    "Learner": "model.learner",
    "NacreError": "errors",
    "Prediction": "model.inference",
    "Settings": "settings",
    "Unreadable": "model.inference",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    return getattr(importlib.import_module(f"engine.{_MODULES[name]}"), name)
