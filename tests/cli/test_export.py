"""`engine.export`, against onnxruntime fed by torchvision from the file's own metadata."""

import json

import onnxruntime
import pytest
import torch

from engine import export
from engine.methods.registry import METHODS
from tests.commands import ROOT, run_module
from tests.models import predictions, score_table, small_learner, torchvision_batch


# PEARL and VPT-deep export all that these three would: adapters, the ridge, two branches and prompts.
@pytest.mark.parametrize(
    "method", [name for name in METHODS if name not in ("ranpac", "aper-adapter", "aper-vpt-shallow")]
)
def test_onnxruntime_gives_the_engines_scores(train, photos, small_flags, tmp_path, capsys, method):
    run, out = tmp_path / "run", tmp_path / "exported" / "model.onnx"
    if method == "simplecil":  # the quickest also stands for a model saved from Python, and for a real process
        learner = small_learner(small_flags, method=method, preprocess="pilot")
        learner.learn(photos)
        learner.save(run)
        done = run_module("engine.export", run, out)
        assert (done.returncode, done.stderr) == (0, "")
    else:
        export.main([str(train("--method", method, "--tasks", 2)), str(out)])
    assert list(out.parent.iterdir()) == [out]
    assert str(ROOT).encode() not in out.read_bytes()

    session = onnxruntime.InferenceSession(out.read_bytes())
    metadata = session.get_modelmeta().custom_metadata_map
    paths = sorted(photos.glob("test/*/000.png"))
    lines = predictions(capsys, run, *paths, "--top", 6, "--device", "cpu")
    expected = score_table(lines, json.loads(metadata["classes"]))
    images = torchvision_batch(paths, json.loads(metadata["preprocess"])).numpy()
    for batch in (1, 6):
        (scores,) = session.run(["scores"], {"images": images[:batch]})
        torch.testing.assert_close(torch.from_numpy(scores), expected[:batch], rtol=1e-3, atol=1e-3)


def test_no_file_is_overwritten(train, refusal):
    run = train("--method", "simplecil")
    assert "never overwritten" in refusal(export.main, [str(run), str(run / "model.safetensors")])
