"""Tiny models in folders, as timm and transformers publish them. These need PyTorch."""

import json
import os

os.environ["USE_TORCH_XLA"] = "0"  # transformers would import it

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"intermediate_size": 16, "image_size": 16, "patch_size": 4}
TIMM_VIT = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 4, "img_size": 16}
TIMM_RESNET = {"layers": [1, 1, 1, 1], "channels": [4, 4, 8, 8]}
HEADS = {
    "causal_lm": "CausalLM",
    "masked_lm": "MaskedLM",
    "classification": "SequenceClassification",
}

OWN_CODE = """\
import pathlib
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput

pathlib.Path("it-ran").touch()

class MeanConfig(PreTrainedConfig):
    model_type = "mean"

class Mean(PreTrainedModel):
    config_class = MeanConfig
    def __init__(self, config):
        super().__init__(config)
        self.body, self.head = torch.nn.Linear(3, 7), torch.nn.Linear(7, config.num_labels)
        self.post_init()
    def forward(self, pixel_values):
        return ImageClassifierOutput(logits=self.head(self.body(pixel_values.mean((2, 3)))))
"""


def _stirred(module):
    """Initial values are too alike, and too small, for a mix-up to show."""
    import torch

    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return module.eval()


def timm_model(folder, name, classes=5, **arguments):
    import timm
    import torch
    from timm.models._hub import save_for_hf

    torch.manual_seed(1)
    module = _stirred(timm.create_model(name, num_classes=classes, **arguments))
    save_for_hf(module, folder, safe_serialization=True, data_config={"mean": MEAN, "std": STD})
    return module


def transformers_model(folder, family, processor=None, classes=5, shard="1GB", **config):
    import torch
    import transformers

    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, num_labels=classes, **config)
    module = _stirred(transformers.AutoModelForImageClassification.from_config(config))
    module.save_pretrained(folder, max_shard_size=shard)
    usual = {"image_processor_type": "ViTImageProcessor", "image_mean": MEAN, "image_std": STD}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor or usual))
    return module


def text_model(folder, family, objective, **config):
    """Of 50 tokens, 64 positions and 3 classes, without dropout."""
    import torch
    import transformers

    from benchmarks.models.text_families import configuration

    torch.manual_seed(1)
    config = configuration(family, objective, **{"vocab_size": 50, "num_labels": 3} | config)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
        elif key in ("bos_token_id", "eos_token_id"):
            setattr(config, key, 2)
    auto = getattr(transformers, f"AutoModelFor{HEADS[objective]}")
    (module := _stirred(auto.from_config(config))).save_pretrained(folder)
    return module


def with_its_own_code(folder):
    import torch
    from safetensors.torch import save_file

    classes = {"AutoConfig": "mean.MeanConfig", "AutoModelForImageClassification": "mean.Mean"}
    folder.mkdir()
    (folder / "mean.py").write_text(OWN_CODE)
    (folder / "config.json").write_text(json.dumps({"model_type": "mean", "auto_map": classes}))
    body = {"body.weight": torch.linspace(-1, 1, 21).reshape(7, 3), "body.bias": torch.ones(7)}
    save_file(body, folder / "model.safetensors")
