"""A model trained with --image-size opens on a processor that rounds the resampled position embedding differently."""

import hashlib
import signal

import pytest
import timm.models.vision_transformer as timm_vit
from safetensors.torch import load_file

from engine import Learner, NacreError
from engine.backbone.load import load_pretrained
from engine.store.files import read, write_tensors
from tests.commands import read_results
from tests.models import CPU, assert_same_tensors, weights_of


@pytest.fixture
def weights(small_flags):
    return weights_of(small_flags)


def sha256(state):
    return hashlib.sha256(b"".join(state[name].numpy().tobytes() for name in sorted(state))).hexdigest()


def rehash_as_resampled(run, weights):
    """Gives the files the hash that version 0.1 took."""
    state = load_pretrained("test_vit", 32, load_file(weights)).model.state_dict()
    write_tensors(run / "backbone.safetensors", state, {})
    for path in filter(lambda path: path.exists(), (run / "model.safetensors", run / "progress.safetensors")):
        description = read(path).header
        description["run"]["weights"] = description.get("backbone", {})["sha256"] = sha256(state)
        write_tensors(path, load_file(path), description)


def test_the_hash_is_of_the_file_on_any_processor(train, weights, monkeypatch):
    run, resample = train("--method", "simplecil"), timm_vit.resample_abs_pos_embed
    assert read_results(run)["hashes"]["weights"] == sha256(load_file(weights))
    monkeypatch.setattr(timm_vit, "resample_abs_pos_embed", lambda *args, **more: resample(*args, **more) * (1 + 1e-7))
    for source in (None, weights):
        assert len(Learner.load(run, hardware=CPU, weights=source).classes) == 6


def test_a_model_with_the_resampled_hash_opens_and_other_weights_do_not(train, weights, tmp_path):
    run = train("--method", "simplecil")
    rehash_as_resampled(run, weights)
    for n, source in enumerate((None, weights)):
        Learner.load(run, hardware=CPU, weights=source).save(tmp_path / str(n))
        assert len(Learner.load(tmp_path / str(n), hardware=CPU).classes) == 6
    state = load_file(weights)
    write_tensors(tmp_path / "other.safetensors", state | {"pos_embed": state["pos_embed"] * 1.01}, {})
    with pytest.raises(NacreError, match="are not those"):
        Learner.load(run, hardware=CPU, weights=tmp_path / "other.safetensors")


@pytest.mark.parametrize("finished", [0, 1])
def test_a_run_with_the_resampled_hash_resumes(train, refusal, weights, monkeypatch, tmp_path, finished):
    score = Learner._score

    def stop(self, tests):
        return signal.raise_signal(signal.SIGINT) if len(self.history) == finished else score(self, tests)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "_score", stop)
        refusal(train)
    rehash_as_resampled(tmp_path / "run", weights)
    assert_same_tensors(train(), train(out="calm"))
    assert len(Learner.load(tmp_path / "run", hardware=CPU).classes) == 6
