"""Writes some tiny models of `make.py` as GGUF files with no tokenizer, by llama.cpp's own converter.

usage: make_gguf.py LLAMA_CPP_SOURCE
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from safetensors.numpy import load_file, save_file

HERE = Path(__file__).parent
CASES = [("llama", "llama3"), ("llama", "attention_bias"), ("llama", "linear"), ("qwen2", "tied"), ("qwen3", "plain")]
CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


def is_used(name: str, config: dict[str, Any]) -> bool:
    """The stored weights are those of all the changes together."""
    if name == "lm_head.weight":
        return not config.get("tie_word_embeddings")
    if name.endswith(".bias") and config["model_type"] == "llama":
        return bool(config.get("attention_bias" if "self_attn" in name else "mlp_bias"))
    return True


def main(source: Path) -> None:
    sys.path.insert(0, str(source))
    convert = runpy.run_path(str(source / "convert_hf_to_gguf.py"))
    given, tensors = json.loads((HERE / "decoders.json").read_text()), load_file(HERE / "decoders.safetensors")
    for kind, case in CASES:
        config = given[kind]["config"] | given[kind]["changes"][case] | {"architectures": [CLASSES[kind]]}
        weights = {name.removeprefix(f"{kind}/"): own for name, own in tensors.items() if name.startswith(f"{kind}/")}
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "config.json").write_text(json.dumps(config))
            save_file(
                {name: own for name, own in weights.items() if is_used(name, config)}, f"{scratch}/model.safetensors"
            )
            output = ["--outtype", "f32", "--model-name", "tiny", "--outfile", str(HERE / f"{kind}-{case}.gguf")]
            with (
                mock.patch.object(convert["get_model_class"](CLASSES[kind]), "set_vocab"),
                mock.patch.object(sys, "argv", ["", scratch, *output]),
            ):
                convert["main"]()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
