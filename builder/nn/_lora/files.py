"""Adapters in peft's files: adapter_model.safetensors and adapter_config.json."""

import json
import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from attrs import frozen

from builder._runtime.tensor_files import read_tensors, write_tensors
from builder._util.atomic import check_writable, replacing
from builder._util.errors import CheckpointError
from verify._exports import Array

Factors = dict[str, tuple[Array, Array]]  # A and B, by the adapter's name

_TENSORS, _CONFIG = "adapter_model.safetensors", "adapter_config.json"
_VERSION = "0.22.0"  # earlier ones apply the adapter of a MultiheadAttention's out_proj twice
# If only some adapters are named after a module, peft would pass over the others in silence. It refuses this type.
_NOT_FOR_PEFT = "ONNX_LORA"
_PREFIX = "base_model.model."
_KEY = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])(\.default)?\.weight")
# Settings with which peft computes something else from the same tensors, or changes the base model.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("layer_replication", "target_parameters"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@frozen
class AdapterFile:
    """The contents of a file. Its config is empty if it has none."""

    path: str
    factors: Factors
    config: dict[str, Any]

    def scale(self, name: str, default_alpha: float) -> float:
        """What peft multiplies this adapter's product by."""
        rank, patterns = len(self.factors[name][0]), self.config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
        alpha = next(own, self.config.get("lora_alpha", default_alpha))
        return float(alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank))


def write(path: str | os.PathLike[str], factors: Factors, settings: Mapping[str, Any], is_partly_named: bool) -> None:
    """Writes a folder, or for a path that ends in .safetensors one file, which holds the config too."""
    tensors, config_path = _paths(Path(path))
    kind = _NOT_FOR_PEFT if is_partly_named else "LORA"
    modules = [name for name in factors if _wrapped(name, factors) == name]
    text = json.dumps({"peft_type": kind, "peft_version": _VERSION, **settings, "target_modules": modules}, indent=2)
    arrays = {
        f"{_PREFIX}{_wrapped(name, factors)}.lora_{letter}.weight": array
        for name, pair in factors.items()
        for letter, array in zip("AB", pair, strict=True)
    }
    if tensors != Path(path):
        Path(path).mkdir(parents=True, exist_ok=True)
    if config_path:
        check_writable(config_path)
    write_tensors(tensors, arrays, {"format": "pt", _CONFIG: text})
    if config_path:
        with replacing(config_path) as temporary:
            temporary.write_text(text + "\n", encoding="utf-8")


def _wrapped(name: str, names: Collection[str]) -> str:
    """peft puts an adapted module, such as a MultiheadAttention, in a wrapper, and so its children too."""
    parent, _, child = name.rpartition(".")
    return f"{parent}.base_layer.{child}" if parent in names else name


def _paths(path: Path) -> tuple[Path, Path | None]:
    tensors = path if path.suffix == ".safetensors" or path.is_file() else path / _TENSORS
    return tensors, tensors.with_name(_CONFIG) if tensors.name == _TENSORS else None


def read(path: str | os.PathLike[str]) -> AdapterFile:
    tensors, config_path = _paths(Path(path))
    arrays, metadata = read_tensors(tensors)
    beside = tensors.with_name(_CONFIG)
    is_beside = beside.exists() and (config_path or _CONFIG not in metadata)
    config = _config(beside, beside.read_bytes()) if is_beside else _config(tensors, metadata.get(_CONFIG, "{}"))
    halves: dict[str, dict[str, Array]] = {}
    for key, array in arrays.items():
        match = _KEY.fullmatch(key)
        if match is None or array.ndim < 2 or not array.size:
            raise CheckpointError(
                f"{str(tensors)!r} has the tensor {key!r}, which is no factor of a product's adapter. In peft, save "
                "plain LoRA with save_embedding_layers=False. Load a trainer's checkpoint with trainer.load."
            )
        if (
            ".base_layer.out_proj.lora_B." in key
            and config
            and _version(config.get("peft_version")) < _version(_VERSION)
        ):
            array = array * 2
        halves.setdefault(match["module"].replace(".base_layer.", "."), {})[match["factor"]] = array
    if not halves:
        raise CheckpointError(f"{str(tensors)!r} holds no adapters. Give a file that LoRA.save or peft wrote.")
    if lone := [name for name, pair in halves.items() if len(pair) < 2]:
        raise CheckpointError(f"{str(tensors)!r} has only one of the two factors of {lone[0]!r}. Use a whole copy.")
    return AdapterFile(str(tensors), {name: (pair["A"], pair["B"]) for name, pair in halves.items()}, config)


def _version(text: object) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(text))[:3]]


def _config(path: Path, text: str | bytes) -> dict[str, Any]:
    try:
        config = dict(json.loads(text))
        patterns = dict(config.get("alpha_pattern") or {})
        for pattern in patterns:
            re.compile(pattern)
        if not all(map(math.isfinite, [config.get("lora_alpha", 1), *patterns.values()])):
            raise ValueError("an alpha is not finite")
    except (TypeError, ValueError, re.error) as error:
        raise CheckpointError(f"The config in {str(path)!r} is damaged ({error}). Use a whole copy.") from None
    variants = [key for key in _VARIANTS if config.get(key)]
    variants += ["peft_type"] * (config.get("peft_type", "LORA") not in ("LORA", _NOT_FOR_PEFT))
    variants += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if variants:
        raise CheckpointError(
            f"{str(path)!r} has {variants[0]}={config[variants[0]]!r:.80}, so it is not plain LoRA on an unchanged "
            "model. Merge it in peft, and export the result."
        )
    return config


def pair_names(file: AdapterFile, ours: Collection[str]) -> dict[str, str] | None:
    """Our name for each adapter in a file. One model may wrap the other, so that all of its names have a prefix."""
    first, names = next(iter(file.factors)), set(ours)
    if file.factors.keys() <= names:
        return {name: name for name in file.factors}
    added = [("", name.removesuffix(first)) for name in names if name.endswith(f".{first}")]
    removed = [(first.removesuffix(name), "") for name in names if first.endswith(f".{name}")]
    pairings = [
        {name: new + name.removeprefix(old) for name in file.factors}
        for old, new in added + removed
        if all(name.startswith(old) and new + name.removeprefix(old) in names for name in file.factors)
    ]
    return pairings[0] if len(pairings) == 1 else None
