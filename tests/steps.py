"""Takes the same steps in the engine and in the plain implementation on timm's blocks."""

from contextlib import closing

import torch

from bench.checks import flat
from bench.machine import KERNELS
from bench.scenario import RandomBatch, model_at, stock_twin
from engine.methods.registry import method_type
from engine.model.step import Stepper
from engine.runtime.device import Runtime
from engine.settings import Hardware
from nacre_kernels.measure import error
from tests.numerics import DEVICE


def stock_steps(model, schedule, batches, dtype):
    stock = stock_twin(model, schedule, model.runtime.device, dtype)
    names = sorted(stock.trained)
    start, steps = flat(stock.trained[name] for name in names), []
    for batch in batches:
        batch.share_chance_with(stock, schedule)
        step = {"loss": stock.step(batch.images, batch.labels).cpu()}
        step["gradients"] = {name: stock.trained[name].grad.cpu().clone() for name in names}
        step["movement"] = flat(stock.trained[name] for name in names) - start
        if hasattr(stock, "mae"):
            step["alpha"], step["mae"] = stock.alpha.cpu().clone(), stock.mae.cpu()
        steps.append(step)
    return steps


def engine_steps(model, schedule, batches):
    method, runtime, steps = model.method, model.runtime, []
    trained = dict(sorted((k, v) for k, v in method.named_parameters() if any(v is p for p in method.trainable())))
    start = flat(trained.values())
    with closing(Stepper(method, schedule)) as stepper:
        for batch in batches:
            row = stepper.step(batch.parts(stepper, padded_to=len(batches[0].labels)), schedule.lr)
            runtime.synchronize()
            step = dict(zip(stepper.columns, row.cpu(), strict=True))
            optimizer = stepper.optimizer
            pieces = optimizer.flat.grad.cpu().clone().split([p.numel() for p in optimizer.parameters])
            grads = dict(zip(optimizer.parameters, pieces, strict=True))
            step["gradients"] = {name: grads[parameter].view(parameter.shape) for name, parameter in trained.items()}
            steps.append(step | {"movement": flat(trained.values()) - start})
    return steps


def errors(steps, expected):
    """Each quantity's relative error, over all steps together."""
    assert steps[0]["gradients"].keys() == expected[0]["gradients"].keys()

    def joined(run, key):
        return flat(flat(step[key].values()) if key == "gradients" else step[key] for step in run)

    return {key: error(joined(steps, key), joined(expected, key)) for key in expected[0]}


def set_up(settings, task, precision, sizes, kernels=KERNELS):
    hardware = Hardware(device=DEVICE, precision=precision, kernels=kernels)
    model = model_at(task, settings, Runtime.choose(hardware, method_type(settings.method).gpu_precision))
    side, device = model.vit.image_size, model.runtime.device
    schedule = model.schedule()
    return model, schedule, [RandomBatch.draw(size, side, device, seed) for seed, size in enumerate(sizes)]


def assert_steps_match(settings, task, sizes=(3, 3, 3, 2), adjust=None, kernels=KERNELS):
    """In fp32. The last batch is ragged, and the engine gets it padded. `adjust` first changes the method in place."""
    model, schedule, batches = set_up(settings, task, "fp32", sizes, kernels)
    if adjust:
        with torch.no_grad():
            adjust(model.method)
    with torch.backends.cudnn.flags(allow_tf32=False):
        expected = stock_steps(model, schedule, batches, torch.float32)
    actual = engine_steps(model, schedule, batches)
    found = errors(actual, expected)
    # mae is 12,500 times a difference of nearly equal logits, so fp32 rounding alone shows in it.
    limits = {"loss": 1e-5, "gradients": 1e-4, "movement": 1e-3, "alpha": 1e-5, "mae": 1e-2}
    assert all(found[key] < limits[key] for key in found), found
    for name, gradient in expected[0]["gradients"].items():  # so that no small tensor hides behind a large one
        assert error(actual[0]["gradients"][name], gradient) < 1e-3, name
    return actual
