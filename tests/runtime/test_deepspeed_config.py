import json

import pytest

from engine.errors import NacreError
from engine.runtime.deepspeed_config import read_deepspeed_config


def read(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return read_deepspeed_config(tmp_path / "config.json", batch_size=256, accumulate=2, ranks=8)


def test_settings_that_agree_are_accepted(tmp_path):
    sizes = {"train_batch_size": 256, "train_micro_batch_size_per_gpu": 16, "gradient_accumulation_steps": "auto"}
    kept = {"zero_optimization": {"stage": 2, "overlap_comm": True}, "bf16": {"enabled": False}, "gradient_clipping": 0}
    assert read(tmp_path, sizes | kept) == kept


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"train_batch_size": 128}, "train_batch_size"),
        ({"train_micro_batch_size_per_gpu": 32}, "train_micro_batch_size_per_gpu"),
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps"),
        ({"gradient_clipping": 1.0}, "gradient_clipping"),
        ({"bf16": {"enabled": True}}, "bf16.enabled"),
        ({"fp16": {"enabled": True}}, "fp16.enabled"),
        ({"optimizer": {"type": "AdamW"}}, "optimizer"),
        ({"scheduler": {"type": "WarmupLR"}}, "scheduler"),
        ({"zero_optimization": {"stage": 3}}, "zero_optimization.stage"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "zero_optimization.offload_optimizer.device"),
    ],
)
def test_a_contradiction_is_refused_by_name(tmp_path, config, name):
    with pytest.raises(NacreError, match=f"sets {name} to"):
        read(tmp_path, config)


def test_a_section_that_is_no_object_is_refused(tmp_path):
    with pytest.raises(NacreError, match="zero_optimization"):
        read(tmp_path, {"zero_optimization": True})


def test_a_config_needs_a_launcher(train, refusal):
    assert "needs a launcher" in refusal(train, "--deepspeed-config", "config.json")
