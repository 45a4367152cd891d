"""`python -m engine.export RUN model.onnx`"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from data_shards import cli
from data_shards.files import write_whole
from engine.cli.use import ModelFlags, say
from engine.errors import NacreError


@dataclass(frozen=True, kw_only=True)
class Command(ModelFlags):
    """Write a run's model as one ONNX file, with its class names and preprocessing in the metadata."""

    out: Annotated[Positional[Path], arg(metavar="MODEL.onnx")]
    """A new file."""


def export(command: Command) -> None:
    out = command.out
    if out.exists():
        raise NacreError(f"{out} already exists and is never overwritten; choose another name, or delete it first")
    if not find_spec("onnxscript"):
        raise NacreError("exporting needs the onnx extra: pip install 'nacre-cil[onnx]'")
    model = command.load().model
    from engine.model.onnx_model import to_onnx

    data, side = to_onnx(model), model.preprocess.size
    write_whole(out, data)
    outputs = f"scores [batch, {len(model.classes)}]"
    outputs += ", probabilities, known_score and known" * (not model.uncalibrated)
    say(f"{out}: images [batch, 3, {side}, {side}] to {outputs}, {len(data) / 1e6:,.1f} MB")


def main(args: Sequence[str] | None = None, prog: str = "python -m engine.export") -> None:
    cli.run(Command, export, prog=prog, errors=(NacreError,), args=args)


if __name__ == "__main__":
    cli.start(main)
