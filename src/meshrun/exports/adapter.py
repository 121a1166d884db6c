"""A run's LoRA adapters as peft reads them, with all else that differs from the base model."""

from pathlib import Path

from meshrun.exports import weights
from meshrun.files import write_json
from meshrun.formats.text_task import CAUSAL_LM
from meshrun.models.freezing import TRANSPOSED, adapter_paths
from meshrun.models.torch.graph.stored import ModuleFile
from meshrun.progress import log

_PREFIX = "base_model.model."


def write(file: ModuleFile, state: weights.Tensors, folder: Path) -> None:
    """`state` is the module's, with the adapters merged."""
    description = file.description
    facts, lora, head = description["for_export"], description["lora"], description["head"]
    rank, alpha = lora["rank"], lora.get("alpha", lora["rank"])
    paths = {name: path for name, (path, _) in description["state_dict"].items()}
    adapted = [path for path in description["adapted"] if path in facts["adaptable"]]
    layers = [path.removesuffix(".weight") for path in adapted]
    if not layers:
        log.warning(
            "No adapter is written, because peft can adapt none of the weights that lora.match "
            "chose. model.safetensors has them merged."
        )
        return

    trained = {each["path"] for each in description["variables"] if each["trainable"]}
    changed = (trained - set(adapted)) | description["graphs"]["training"]["updates"].keys()
    changed |= {paths[name] for name in facts["fresh"] if name in paths}
    transposed = {each["path"] for each in description["variables"] if each.get(TRANSPOSED)}
    whole = {
        name: value
        for name, value in state.items()
        if paths[name] in changed or any(name.startswith(f"{each}.") for each in head)
    }
    tensors = {}
    for path, layer in zip(adapted, layers, strict=True):
        a, b = (file.tensors[each] for each in adapter_paths(path))
        shape = state[path].shape  # a convolution's adapter is two convolutions
        tensors[f"{layer}.lora_A.weight"] = a.reshape(rank, -1, *shape[2:])
        tensors[f"{layer}.lora_B.weight"] = b.reshape(*b.shape, *[1] * (len(shape) - 2))
        if path in whole:  # it started from the seed, so the base model lacks it
            change = b @ a * (alpha / rank)
            whole[path] = whole[path] - (change.T if path in transposed else change.reshape(shape))
    for name, value in whole.items():  # peft loads these into the base model, as it does biases
        owner, _, leaf = name.rpartition(".")
        tensors[f"{owner}.base_layer.{leaf}" if owner in layers else name] = value

    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": description["id"],
        "revision": description["revision"],
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": layers,
        "modules_to_save": head,
    }
    if transposed.intersection(adapted):
        config["fan_in_fan_out"] = True
    if description.get("text", {}).get("objective") == CAUSAL_LM:
        config["task_type"] = "CAUSAL_LM"
    write_json(folder / "adapter_config.json", config)
    named = {_PREFIX + name: value for name, value in tensors.items()}
    weights.save(named, folder / "adapter_model.safetensors")
