"""meshrun.json: the classes, and every step from a photo or a text to a model's input."""

from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.formats.text_task import CLASSIFICATION, PADDING

NAME, FORMAT = "meshrun.json", 1
_OF_TEXT = ("objective", "context", "vocabulary", "tokenizer", "pad_id", "end_id", "mask_id")


def of_keras_model(card: Mapping[str, Any]) -> dict[str, Any]:
    if text := card.get("text"):
        output = "probabilities" if text["objective"] == CLASSIFICATION else "logits"
        given = {"dtype": "int32", "padding": PADDING, "attention_mask": False}
        return _manifest(card, "keras", output) | {"input": given}
    height, width, channels = card["image_shape"]
    return _manifest(card, "keras", "probabilities") | {
        "input": {
            "layout": "NHWC",
            "size": [height, width],
            "channels": "RGB" if channels == 3 else "grey",
            "scale": 1.0,
            "mean": [0.0] * channels,
            "std": [1.0] * channels,
        }
    }


def of_module(card: Mapping[str, Any], description: Mapping[str, Any]) -> dict[str, Any]:
    """`description` is that of the run's model.npz."""
    steps, facts = description["preprocessing"], description["for_export"]
    output = "probabilities" if description["gives_probabilities"] else "logits"
    manifest = _manifest(card, description["kind"], output)
    manifest["input"] = _ids(steps) if card.get("text") else _pixels(card["image_shape"], steps)
    if "builder" in facts:
        return manifest | {"builder": facts["builder"]}
    if "auto_class" in facts:
        manifest["auto_class"] = facts["auto_class"]
    base = {"id": description["id"], "revision": description["revision"]}
    base["pretrained"] = bool(description["pretrained_sha256"])
    return manifest | {"base": base, "versions": facts["versions"]}


def _ids(steps: Mapping[str, Any]) -> dict[str, Any]:
    return {"dtype": "int64", "padding": steps["pad_id"], "attention_mask": steps["attention_mask"]}


def _pixels(shape: Sequence[int], steps: Mapping[str, Any]) -> dict[str, Any]:
    height, width, channels = shape
    channels = 3 if steps["channels"] else channels
    return {
        "layout": "NCHW",
        "size": steps["size"] or [height, width],
        "channels": steps["channels"] or ("RGB" if channels == 3 else "grey"),
        "scale": 1 / 255,
        "mean": steps["mean"] or [0.0] * channels,
        "std": steps["std"] or [1.0] * channels,
    }


def _manifest(card: Mapping[str, Any], kind: str, output: str) -> dict[str, Any]:
    common = {"version": FORMAT, "format": kind, "classes": list(card["classes"]), "output": output}
    if text := card.get("text"):
        return common | {"text": {key: text[key] for key in _OF_TEXT}}
    return common | {
        "photo": {
            "shape": list(card["image_shape"]),
            "resize": card.get("resize", "stretch"),
            "interpolation": "bilinear",
        },
    }
