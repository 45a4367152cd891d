"""DeepSpeed's entry point, and the user's `--deepspeed-config`, checked against the run's own settings."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import NacreError

OWN_PRECISION = "the run chooses it with --precision, and keeps what trains in fp32"
PRECISIONS = ("fp16", "bf16", "bfloat16", "amp", "torch_autocast")
SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


class DeepSpeed(NamedTuple):
    initialize: Callable[..., Any]
    config: dict[str, Any]


def start_deepspeed(gpu: bool, config: dict[str, Any]) -> DeepSpeed:
    os.environ["DS_ACCELERATOR"] = "cuda" if gpu else "cpu"
    logging.getLogger("DeepSpeed").disabled = True
    try:
        import deepspeed
    except ModuleNotFoundError as error:
        raise NacreError(f"a launcher needs DeepSpeed ({error}); install nacre-cil with its deepspeed extra") from error
    # On a CPU it would spend a minute compiling an op that only its inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return DeepSpeed(deepspeed.initialize, config)


def read_deepspeed_config(path: Path, batch_size: int | None, accumulate: int, ranks: int) -> dict[str, Any]:
    """Returns the settings that DeepSpeed is to be given. One whose value is "auto" is left to the run."""
    try:
        config = json.loads(path.read_bytes(), object_hook=lambda d: {k: v for k, v in d.items() if v != "auto"})
    except ValueError as error:
        raise NacreError(f"--deepspeed-config {path} is not JSON: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("zero_optimization", {}), dict):
        raise NacreError(f"--deepspeed-config {path} must hold a JSON object, and so must its zero_optimization")

    def lookup(name: str) -> Any:
        value: Any = config
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    micro = batch_size and -(-batch_size // (ranks * accumulate))
    batch = f"--batch-size is {batch_size}" if batch_size else "the method sets the batch, unless --batch-size is given"
    # A setting, the values that agree with the run, and why.
    rules: list[tuple[str, tuple[object, ...], str]] = [
        ("train_batch_size", (batch_size,), batch),
        ("train_micro_batch_size_per_gpu", (micro,), f"{batch}, over {ranks} rank(s) and {accumulate} part(s)"),
        ("gradient_accumulation_steps", (accumulate,), f"--accumulate is {accumulate}"),
        ("gradient_clipping", (0,), "the methods train without clipping"),
        ("optimizer", (), "the method chooses the optimiser; see --lr and --weight-decay"),
        ("scheduler", (), "the method chooses the schedule; see --lr and --epochs"),
        ("managed_gradient_accumulation", (True,), "accumulation is set by --accumulate"),
        *((f"{name}.enabled", (False,), OWN_PRECISION) for name in PRECISIONS),
        ("zero_optimization.stage", (0, 1, 2), "every rank needs all the parameters, so stages 0 to 2 are supported"),
        *((f"zero_optimization.{name}.device", ("none",), "the optimiser steps on the device")
          for name in ("offload_optimizer", "offload_param")),
    ]  # fmt: skip
    for name, agreeing, reason in rules:
        if (value := lookup(name)) is not None and value not in agreeing:
            raise NacreError(f"--deepspeed-config {path} sets {name} to {json.dumps(value)}, but {reason}")
    return {key: value for key, value in config.items() if key not in SIZES}
