"""A PyTorch loop with a fused optimizer, no DataLoader and no logging."""

import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.baselines.torch_models import build
from benchmarks.workloads import Workload
from meshrun.training.schedule import rate_factor


def _optimizer(weights: list[Any], settings: dict[str, Any]) -> Any:
    common = {"lr": settings["learning_rate"], "weight_decay": settings["weight_decay"]}
    if settings["name"] == "sgd":
        return torch.optim.SGD(weights, momentum=settings["momentum"], fused=True, **common)
    betas = settings["beta_1"], settings["beta_2"]
    return torch.optim.AdamW(weights, betas=betas, eps=settings["epsilon"], fused=True, **common)


class Loop:
    def __init__(self, workload: Workload, precision: str, steps: int, mode: str) -> None:
        """`mode` is eager, channels_last, or compile, which has channels_last too."""
        torch.set_flush_denormal(True)
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")
        self._workload, self._device = (
            workload,
            "cpu" if os.getenv("CUDA_VISIBLE_DEVICES") == "" else "cuda",
        )
        self._format = torch.contiguous_format if mode == "eager" else torch.channels_last
        self._model = build(workload)
        self._model.to(self._device, memory_format=self._format)
        self._forward = torch.compile(self._model) if mode == "compile" else self._model
        self._autocast = torch.autocast(self._device, torch.bfloat16, precision == "bfloat16")
        self._loss = torch.nn.CrossEntropyLoss(label_smoothing=workload.label_smoothing)
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimizer = _optimizer(weights, workload.optimizer)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda done: rate_factor(workload.schedule, done, steps, steps)
        )

    def _sent(self, array: NDArray[Any]) -> Any:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().cuda(non_blocking=True) if self._device == "cuda" else tensor

    def _pixels(self, images: NDArray[np.uint8]) -> Any:
        pixels = self._sent(images).permute(0, 3, 1, 2)
        return pixels.to(torch.float32, memory_format=self._format).div_(255)

    def train(self, images: NDArray[np.uint8], labels: NDArray[Any]) -> None:
        self._model.train()
        for rows in np.random.permutation(len(images)).reshape(-1, self._workload.batch_size):
            targets = self._sent(labels[rows]).long()
            with self._autocast:
                loss = self._loss(self._forward(self._pixels(images[rows])), targets)
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            self._schedule.step()
        loss.item()

    def logits(self, images: NDArray[np.uint8]) -> NDArray[Any]:
        self._model.eval()
        size = self._workload.batch_size
        with torch.inference_mode():
            batches = np.split(np.array(images), range(size, len(images), size))
            return np.concatenate([self._model(self._pixels(each)).cpu() for each in batches])
