"""Writes one small model with random weights of each family, as .pt2 and as ONNX."""

import argparse
import inspect
import sys
from pathlib import Path

import timm
import torch
import transformers
from exports import Subject, with_no_zeros, write_forms
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

MOST_PARAMETERS = 60_000_000
SMALL = {"num_hidden_layers": 2, "encoder_layers": 2, "decoder_layers": 2, "num_decoder_layers": 2, "vocab_size": 1024}
SMALL |= {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SMALL |= {"intermediate_size": 96, "moe_intermediate_size": 32, "decoder_attention_heads": 4, "pad_token_id": 0}


def parameters(model: nn.Module) -> int:
    return sum(own.numel() for own in model.parameters())


def from_timm(family: str) -> Subject:
    names = timm.list_models(module=family)
    hints = ("atto", "femto", "pico", "nano", "micro", "xxs", "tiny", "xs", "small", "0", "1")
    name = min(names, key=lambda own: (next((n for n, hint in enumerate(hints) if hint in own), len(hints)), len(own)))
    with torch.device("meta"):
        count = parameters(timm.create_model(name))
    if count > MOST_PARAMETERS:
        raise ValueError(f"{name} is too large")
    model = with_no_zeros(timm.create_model(name))
    shape = timm.data.resolve_data_config(model=model)["input_size"]
    return Subject(model, [[torch.randn(batch, *shape)] for batch in (2, 1)], [{0: "batch"}])


def from_transformers(family: str) -> Subject:
    config = transformers.AutoConfig.for_model(family)
    for name, value in SMALL.items():
        if isinstance(getattr(config, name, None), int):
            setattr(config, name, value)
    if isinstance(getattr(config, "layer_types", None), list):
        config.layer_types = config.layer_types[:2]
    with torch.device("meta"):
        count = parameters(transformers.AutoModel.from_config(config))
    if count > MOST_PARAMETERS:
        raise ValueError("it is too large")
    model = with_no_zeros(transformers.AutoModel.from_config(config).float())
    taken = inspect.signature(model.forward).parameters

    def call(batch: int, length: int) -> dict[str, Tensor]:
        ids, side = torch.randint(5, 200, (batch, length)), getattr(config, "image_size", 64)
        inputs = {
            "input_ids": {"input_ids": ids, "attention_mask": (torch.arange(length) < length - ids[:, :1] % 2).long()},
            "pixel_values": {"pixel_values": torch.randn(batch, 3, side, side)},
            "input_values": {"input_values": torch.randn(batch, 400 * length)},
        }[model.main_input_name] | {"decoder_input_ids": ids[:, 2:].clone()}
        return {name: own for name, own in inputs.items() if name in taken}

    calls = [call(2, 12), call(3, 21)]
    names, options = list(calls[0]), {"use_cache": False} if "use_cache" in taken else {}

    def first_result(*x: Tensor) -> object:
        return model(**dict(zip(names, x, strict=True)), **options)[0]

    example = list(calls[0].values())
    with torch.no_grad():
        first, again = (tree_leaves(first_result(*example))[0] for _ in range(2))
        if not torch.equal(first, again):
            raise ValueError("its results are random, or NaN")
    axes = [{0: "batch"} if name == "pixel_values" else {0: "batch", 1: "length"} for name in names]
    return Subject(first_result, [list(own.values()) for own in calls], axes, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("library", choices=["timm", "transformers"])
    parser.add_argument("families", nargs="*")
    parser.add_argument("--onnx-every", type=int, default=1, help="ONNX takes several times as long to export")
    options = parser.parse_args()
    torch.set_num_threads(1)
    is_timm = options.library == "timm"
    for number, family in enumerate(options.families or (timm.list_modules() if is_timm else MODEL_MAPPING_NAMES)):
        torch.manual_seed(0)
        try:
            subject = from_timm(family) if is_timm else from_transformers(family)
            subject.settings["of_greatest"] = 1e-3
            forms = ["pt2"] if number % options.onnx_every else ["pt2", "onnx"]
            write_forms(options.folder, f"{options.library}.{family}", subject, forms)
        except Exception as error:
            print(f"{family} cannot be made: {str(error).strip()[:100]!r}", file=sys.stderr)


if __name__ == "__main__":
    main()
