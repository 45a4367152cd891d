"""A model's forward pass as ONNX: normalised `images` [batch, 3, size, size] to `scores` [batch, classes], in fp32."""

import dataclasses
import json
import logging
import warnings

import torch
from onnx.checker import MAXIMUM_PROTOBUF
from onnxscript import ir
from torch import Tensor, nn

from data_shards.decode import MAX_SHORT_SIDE
from engine.errors import NacreError
from engine.heads.calibration import Verdict
from engine.model.model import Model


class _Outputs(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.method, self.calibration = model.method, None if model.uncalibrated else model.calibration

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        scores = self.method(images)
        return scores, *(self.calibration(scores) if self.calibration else ())


def to_onnx(model: Model) -> bytes:
    """`model` must be on the CPU in fp32, where it runs PyTorch's own operators."""
    names = ["scores", *Verdict._fields * (not model.uncalibrated)]
    example = torch.zeros(2, 3, model.preprocess.size, model.preprocess.size)
    for classifier in model.classifiers():
        classifier.simplify()
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # about the exporter's own internals
        program = torch.onnx.export(
            _Outputs(model).eval(), (example,), input_names=["images"], output_names=names,
            dynamic_shapes=({0: "batch"},), opset_version=20, verbose=False,
        )  # fmt: skip
    assert program is not None
    graph = program.model
    size = sum(value.const_value.nbytes for value in graph.graph.initializers.values() if value.const_value)
    if size > MAXIMUM_PROTOBUF:
        raise NacreError(f"the weights take {size / 1e9:.1f} GB, but one ONNX file holds at most 2 GB")
    for node in graph.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    preprocess = dataclasses.asdict(model.preprocess) | {"interpolation": "bicubic", "max_short_side": MAX_SHORT_SIDE}
    fitted = {"sharpness": model.calibration.sharpness, "threshold": model.calibration.threshold}
    graph.metadata_props.update(
        classes=json.dumps(model.classes),
        preprocess=json.dumps(preprocess),
        calibration=json.dumps(None if model.uncalibrated else fitted),
        method=model.settings.method,
        backbone=model.settings.backbone,
    )
    return ir.to_proto(graph).SerializeToString()
