"""Brings each step's scalars to the host without making the device wait."""

import math

import torch
from torch import Tensor


class StepLog:
    def __init__(self, columns: list[str]) -> None:
        self.columns = columns
        self.arrived: list[Tensor] = [torch.empty(0, len(columns))]
        self.count = 0
        self.on_device: list[Tensor] = []
        self.in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def __len__(self) -> int:
        """The number of rows on the host."""
        return self.count

    def append(self, row: Tensor) -> None:
        self.on_device.append(row)

    def extend(self, rows: Tensor) -> Tensor:
        self.arrived.append(rows)
        self.count += len(rows)
        return rows

    def poll(self) -> Tensor:
        """Sends the newest rows on their way, and returns those that the call before sent (on a CPU, the newest)."""
        if not self.on_device[0].is_cuda:
            return self.flush()
        landed = self._land()
        self.in_flight = (
            torch.stack(self.on_device).to("cpu", non_blocking=True),
            torch.cuda.current_stream().record_event(),
        )
        self.on_device = []
        return self.extend(landed)

    def flush(self) -> Tensor:
        """Returns every row that was not yet on the host."""
        rows = torch.cat([self._land(), *([torch.stack(self.on_device).cpu()] if self.on_device else [])])
        self.on_device = []
        return self.extend(rows)

    def _land(self) -> Tensor:
        if self.in_flight is None:
            return self.arrived[0]
        (rows, event), self.in_flight = self.in_flight, None
        event.synchronize()
        return rows.clone()  # out of pinned memory

    def table(self) -> Tensor:
        return torch.cat(self.arrived)

    def latest(self, *names: str) -> dict[str, float]:
        rows = self.arrived[-1]
        return {name: rows[-1, self.columns.index(name)].item() for name in names if name in self.columns and len(rows)}

    def thinned(self, points: int) -> dict[str, list[float | None]]:
        """Each column's means over at most `points` runs of steps, and `step`, the last step of each run."""
        runs = self.table().double().split(math.ceil(self.count / points))
        means = torch.stack([run.where(run.isfinite(), torch.nan).nanmean(0) for run in runs])
        trace: dict[str, list[float | None]] = {"step": torch.tensor([len(run) for run in runs]).cumsum(0).tolist()}
        for name, values in zip(self.columns, means.T.tolist(), strict=True):
            trace[name] = [None if math.isnan(value) else float(f"{value:.6g}") for value in values]
        return trace
