"""Fetches a timm ViT, and refuses any architecture that `FrozenViT` does not compute."""

import difflib
import functools
import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from timm.layers import Attention, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from engine.backbone.weights import read_weights
from engine.errors import NacreError

SUPPORTED = "Nacre runs plain ViTs, DeiT without a distillation token, and DINOv2 Small to Large"


@dataclass(frozen=True)
class Pretrained:
    name: str  # always with its tag
    model: Any  # timm's VisionTransformer, in fp32 on the CPU
    loaded: Mapping[str, Tensor]  # as they were read, before any resampling, whose rounding differs between processors

    @functools.cached_property
    def digest(self) -> str:
        return _digest(self.loaded)

    def answers_to(self, digest: str) -> bool:
        """A stored model may also hold the hash of the resampled weights."""
        return digest == self.digest or digest == _digest(self.model.state_dict())


def _digest(state: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(state.items()):
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def full_name(name: str) -> str:
    """`name` with its tag: timm's default weights for an untagged name change between releases."""
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(["vit_*", "deit*"], pretrained=True), 1)
        raise NacreError(
            f"unknown --backbone {name!r}" + (f"; did you mean {close[0]}?" if close else f". {SUPPORTED}")
        )
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tags = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise NacreError(f"unknown weights tag in --backbone {name!r}; timm has {', '.join(tags)}") from None
    return f"{config.architecture}.{config.tag}" if config and config.tag else name


def load_pretrained(name: str, image_size: int | None, weights: Path | Mapping[str, Tensor] | None) -> Pretrained:
    """`weights` is a safetensors file or a state dict; None downloads the tag's."""
    name = full_name(name)
    with torch.device("meta"):
        _check_architecture(name, timm.create_model(name, num_classes=0))
        model: Any = timm.create_model(name, num_classes=0, img_size=image_size)
    side, patch = model.patch_embed.img_size[0], model.patch_embed.patch_size[0]
    if side % patch:
        raise NacreError(f"--image-size {side} is not a multiple of {name}'s {patch}-pixel patches")
    source = f"--weights {weights}" if isinstance(weights, Path) else f"the weights of {name}"
    state = _download(name, model) if weights is None else weights
    state = read_weights(state, name) if isinstance(state, Path) else state
    try:
        # Another library's layout has no `pos_embed`, and counts as read once timm has converted it.
        loaded = _without_head(state if "pos_embed" in state else checkpoint_filter_fn(dict(state), model))
        model.load_state_dict(checkpoint_filter_fn(dict(loaded), model), assign=True)
    except (RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise NacreError(f"{source} does not fit --backbone {name}: {reason}") from error
    return Pretrained(name, model.eval().requires_grad_(False), loaded)


def _without_head(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.float() for name, tensor in state.items() if not name.startswith("head.")}


def _download(name: str, model: Any) -> Mapping[str, Tensor]:
    repository = model.pretrained_cfg.get("hf_hub_id")
    if not repository:
        raise NacreError(f"timm has no weights for {name}; give a file with --weights")
    if isinstance(cached := try_to_load_from_cache(repository, "model.safetensors"), str):
        return read_weights(Path(cached), name)  # with no wait for the network, and whatever the hub holds by now
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it reports each retry
    try:
        return timm.models.load_state_dict_from_hf(repository)
    except Exception as error:  # the hub's client raises its transport's errors as well as its own
        from data_shards._remote.hub import hub_fault
        from data_shards._remote.remote import reason

        fault = hub_fault(error) or f"{reason(error)}; check the network"
        raise NacreError(
            f"cannot download {repository} from huggingface.co: {fault}. A local file can be given with --weights"
        ) from error


def _check_architecture(name: str, model: Any) -> None:
    """Works from what is allowed, so that a layer which timm adds later is refused rather than left out."""
    if type(model) is not VisionTransformer:
        raise NacreError(f"--backbone {name} is a {type(model).__name__}. {SUPPORTED}")
    allowed: dict[str, tuple[type, ...]] = {
        "patch_embed": (PatchEmbed,), "proj": (nn.Conv2d, nn.Linear), "blocks": (nn.Sequential,),
        "attn": (Attention,), "qkv": (nn.Linear,), "mlp": (Mlp,), "fc1": (nn.Linear,), "fc2": (nn.Linear,),
        "act": (nn.GELU, timm.layers.GELU), "ls1": (timm.layers.LayerScale,), "ls2": (timm.layers.LayerScale,),
    }  # fmt: skip
    for path, module in list(model.named_modules())[1:]:
        leaf = path.rpartition(".")[2]
        if path == "norm" or leaf in ("norm1", "norm2"):
            fits = isinstance(module, nn.LayerNorm) and module.bias is not None
        else:
            fits = type(module) in (nn.Identity, nn.Dropout, *allowed.get(leaf, (Block,) * leaf.isdigit()))
        if not fits or getattr(module, "approximate", "none") != "none":
            raise NacreError(f"--backbone {name} has {type(module).__name__} at {path}. {SUPPORTED}")
    attention: Any = model.blocks[0].attn
    if model.global_pool != "token" or model.cls_token is None or model.pos_embed is None:
        raise NacreError(f"--backbone {name} has no class-token feature or no position embedding. {SUPPORTED}")
    if attention.head_dim % 16 or attention.head_dim > 128 or attention.qkv.out_features != 3 * model.embed_dim:
        raise NacreError(f"--backbone {name} has attention heads of width {attention.head_dim}. {SUPPORTED}")
