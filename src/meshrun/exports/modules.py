"""The folder of a PyTorch model: as timm, transformers or `load_state_dict` reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from meshrun.errors import some
from meshrun.exports import adapter, weights
from meshrun.files import write_json
from meshrun.models.torch.graph.stored import ModuleFile
from meshrun.progress import log


def write(file: ModuleFile, manifest: Mapping[str, Any], folder: Path) -> None:
    description, state = file.description, weights.state_dict(file)
    facts = description["for_export"]
    names = facts.get("names", {})
    paths = {key: path for key, (path, _) in description["state_dict"].items()}
    tied = set(facts.get("tied", ()))  # transformers ties these again as it loads
    sources = {path for key, path in paths.items() if key not in tied}
    kept = (key for key in state if key not in tied or paths[key] not in sources)
    weights.save({names.get(key, key): state[key] for key in kept}, folder / "model.safetensors")
    if lacking := [key for key in facts.get("keys", ()) if key not in state]:
        log.warning(
            "The module's state_dict has %s, which is no parameter or buffer, and so is not in "
            "model.safetensors. Load that with strict=False.",
            some(lacking),
        )
    if description["kind"] == "timm":
        write_json(folder / "config.json", _timm_config(description["config"], manifest))
    elif description["kind"] == "transformers":
        classes = dict(enumerate(manifest["classes"]))
        labels = {"id2label": classes, "label2id": {name: at for at, name in classes.items()}}
        write_json(folder / "config.json", description["config"] | (labels if classes else {}))
        if "photo" in manifest:
            write_json(folder / "preprocessor_config.json", processor_config(manifest))
        if facts.get("imposed_tokenizer") and not description["text"]["is_models_own"]:
            log.warning(
                "For this family AutoTokenizer always takes %s, which may give other ids than the "
                "run's tokenizer. Load that with PreTrainedTokenizerFast.from_pretrained.",
                facts["imposed_tokenizer"],
            )
        for name, source in facts["code"].items():
            (folder / name).write_text(source, "utf-8")
        if description["lora"]:
            adapter.write(file, state, folder / "adapter")


def _timm_config(config: Mapping[str, Any], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What timm recommends for the published weights gives way to what these were trained with."""
    given, published = manifest["input"], config["pretrained_cfg"]
    outdated = {"test_input_size", "test_crop_pct", "test_pool_size"}
    outdated |= {"label_names", "label_descriptions"}
    if published["input_size"][1:] != given["size"]:
        outdated.add("pool_size")
    trained = {key: value for key, value in published.items() if key not in outdated} | {
        "input_size": [len(given["mean"]), *given["size"]],
        "interpolation": manifest["photo"]["interpolation"],
        "crop_pct": 1.0,
        "crop_mode": "center" if manifest["photo"]["resize"] == "crop" else "squash",
        "mean": given["mean"],
        "std": given["std"],
    }
    return {**config, "label_names": manifest["classes"], "pretrained_cfg": trained}


def processor_config(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Not of the model's own family: many of those always crop, or scale in a way of their own."""
    given, crops = manifest["input"], manifest["photo"]["resize"] == "crop"
    size = dict(zip(("height", "width"), given["size"], strict=True))
    if crops and size["height"] != size["width"]:
        log.warning(
            "An image processor cannot crop to a shape that is not square as meshrun does, and "
            "keeps less of a photo. For the same pixels, use decoding.py."
        )
    config = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": given["channels"] != "grey",
        "do_resize": True,
        "size": {"shortest_edge": max(given["size"])} if crops else size,
        "resample": int(Image.Resampling.BILINEAR),
        "do_center_crop": crops,
        "crop_size": size,
        "do_rescale": True,
        "rescale_factor": given["scale"],
        "do_normalize": True,
        "image_mean": given["mean"],
        "image_std": given["std"],
    }
    if given["channels"] != "BGR":
        return config
    if set(given["mean"]) == {0} and set(given["std"]) == {1}:  # this one cannot normalise
        flipping = {"image_processor_type": "MobileViTImageProcessor"}
        return config | flipping | {"do_flip_channel_order": True, "do_normalize": False}
    return config | {
        "image_processor_type": "PPLCNetImageProcessor",
        "resize_short": None,
        "image_mean": given["mean"][::-1],  # it normalises before it flips
        "image_std": given["std"][::-1],
    }
