"""A run's TensorBoard log, which is a function of its history and so holds every point once."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from data_shards.files import naming
from engine.store.record import TaskRecord
from engine.store.results import forgetting

HEADER, FOOTER = 12, 4  # bytes around each record


def write_events(path: Path, history: Sequence[TaskRecord]) -> None:
    """Appends what the file lacks, after the last record that is right, so an open TensorBoard follows along."""
    with naming(path), path.open("a+b") as file:
        file.seek(0)
        held, offset, writer = file.read(), 0, RecordWriter(file)
        for event in _events(history):
            data = event.SerializeToString()
            end = offset + HEADER + len(data) + FOOTER
            if end > len(held) or held[offset + HEADER : end - FOOTER] != data:
                if held:
                    file.truncate(offset)
                    held = b""
                writer.write(data)
            offset = end


def _events(history: Sequence[TaskRecord]) -> Iterator[Event]:
    """`train/` counts steps over all tasks, and the rest counts tasks. The clock is the run's seconds of work."""
    yield Event(file_version="brain.Event:2")
    steps, clock = 0, 0.0
    for number, task in enumerate(history, 1):
        seconds = task["seconds"]
        if trace := task["trace"]:
            for n, step in enumerate(trace["step"]):
                scalars = {f"train/{name}": values[n] for name, values in trace.items() if name != "step"}
                yield _event(steps + step, clock + seconds["train"] * step / trace["step"][-1], scalars)
            steps += trace["step"][-1]
        clock += sum(seconds.values())
        scalars = {
            "test/accuracy": task["accuracy"],
            "test/forgetting": forgetting(history[:number]),
            **{f"accuracy_by_task/{n}": accuracy for n, accuracy in enumerate(task["by_task"], 1)},
            **{f"seconds/{phase}": value for phase, value in seconds.items()},
        }
        yield _event(number, clock, scalars)


def _event(step: int, clock: float, scalars: Mapping[str, float | None]) -> Event:
    values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items() if value is not None]
    return Event(wall_time=clock, step=step, summary={"value": values})
