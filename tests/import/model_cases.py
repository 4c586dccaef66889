"""Exports well-known models with random weights, in each form: `model_cases.py FOLDER [NAME ...]`."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import transformers
from exports import Subject, with_no_zeros, write_forms
from torch import Tensor


def image_model(name: str, shapes: list[tuple[int, ...]], axes: dict[int, str]) -> Subject:
    model = with_no_zeros(timm.create_model(name))
    return Subject(model, [[torch.randn(shape)] for shape in shapes], [axes])


def tokens(*shape: int) -> Tensor:
    return torch.randint(5, 1000, shape)


def gpt2() -> Subject:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    config = model.config

    def step(ids: Tensor, mask: Tensor, *past: Tensor) -> list[Tensor]:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        result = model(ids, attention_mask=mask, past_key_values=cache, use_cache=True)
        return [result.logits, *(own for layer in cache.layers for own in (layer.keys, layer.values))]

    def call(batch: int, new: int, old: int) -> list[Tensor]:
        past = [torch.randn(batch, config.n_head, old, 64) for _ in range(2 * config.n_layer)]
        return [tokens(batch, new), torch.ones(batch, old + new, dtype=torch.int64), *past]

    axes = [{0: "batch", 1: "new"}, {0: "batch", 1: "all"}, *[{0: "batch", 2: "old"}] * 2 * config.n_layer]
    return Subject(step, [call(2, 3, 5), call(1, 1, 100), call(3, 20, 2)], axes, model)


def translator(model: torch.nn.Module, calls: list[list[Tensor]], source_axes: dict[int, str]) -> Subject:
    def logits(source: Tensor, target: Tensor) -> object:
        # With no mask it looks for packed sequences with `diff`, which the TorchScript exporter lacks.
        mask = torch.ones_like(target)
        return model(source, decoder_input_ids=target, decoder_attention_mask=mask, use_cache=False).logits

    return Subject(logits, calls, [source_axes, {0: "batch", 1: "target"}], model)


def t5() -> Subject:
    calls = [[tokens(batch, n), tokens(batch, m)] for batch, n, m in [(2, 7, 5), (1, 64, 32), (3, 20, 1)]]
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0))
    return translator(model, calls, {0: "batch", 1: "source"})


def whisper() -> Subject:
    calls = [[torch.randn(batch, 80, 3000), tokens(batch, m)] for batch, m in [(2, 5), (1, 32)]]
    return translator(transformers.WhisperForConditionalGeneration(transformers.WhisperConfig()), calls, {0: "batch"})


def large() -> Subject:
    """Its 2.4 GB of weights are more than one protobuf message holds."""
    layers = [own for _ in range(9) for own in (torch.nn.Linear(8192, 8192), torch.nn.LayerNorm(8192))]
    return Subject(torch.nn.Sequential(*layers), [[torch.randn(batch, 8192)] for batch in (2, 1)], [{0: "batch"}])


CONVOLUTIONAL = {
    "resnet18": "resnet18",
    "mobilenetv3": "mobilenetv3_large_100",
    "efficientnet": "efficientnet_b0",
    "convnext": "convnext_atto",
}
EXPORTED: dict[str, Callable[[], Subject]] = {
    "resnet50": lambda: image_model(
        "resnet50", [(2, 3, 96, 128), (1, 3, 224, 224)], {0: "batch", 2: "height", 3: "width"}
    ),
    **{
        name: functools.partial(image_model, model, [(2, 3, 224, 224), (1, 3, 224, 224)], {0: "batch"})
        for name, model in CONVOLUTIONAL.items()
    },
    "vit": lambda: image_model("vit_base_patch16_224", [(2, 3, 224, 224), (1, 3, 224, 224)], {0: "batch"}),
    "gpt2": gpt2,
    "t5": t5,
    "whisper": whisper,
    "large": large,
}

if __name__ == "__main__":
    for name in sys.argv[2:] or EXPORTED:
        torch.manual_seed(0)
        write_forms(Path(sys.argv[1]), name, EXPORTED[name]())
