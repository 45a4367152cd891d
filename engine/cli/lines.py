"""A prediction as one line of text, JSON or CSV."""

import csv
import io
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

from data_shards.text import cell, visible

if TYPE_CHECKING:
    from engine.model.inference import Prediction


def as_text(prediction: "Prediction") -> str:
    return "\t".join([visible(prediction.path), *(f"{visible(s.label)}\t{s.score:.4f}" for s in prediction.top)])


def as_json(prediction: "Prediction") -> str:
    verdict = {"known": prediction.known, "known_score": prediction.known_score}
    top = [score._asdict() for score in prediction.top]
    return json.dumps({"path": str(prediction.path), "label": prediction.label, **verdict, "top": top})


def csv_header(top: int) -> str:
    others = (f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "score", "probability"))
    return ",".join(["path", "label", "score", "probability", "known", "known_score", *others])


def as_csv(prediction: "Prediction") -> str:
    best, *others = prediction.top
    values = [str(prediction.path), *best, prediction.known, prediction.known_score, *(x for s in others for x in s)]
    return _row(map(_field, values))


def _field(value: str | float | bool | None) -> str | float | None:
    if isinstance(value, bool):
        return json.dumps(value)
    return cell(value) if isinstance(value, str) else value and round(value, 6)


def _row(fields: Iterable[object]) -> str:
    """All text is quoted, for the spreadsheets that also split at semicolons or tabs."""
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_STRINGS, lineterminator="").writerow(fields)
    return line.getvalue()
