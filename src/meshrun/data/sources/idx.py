"""MNIST and Fashion-MNIST: four IDX files each, under the same names."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from meshrun.config.workspace import Workspace
from meshrun.data.download import RemoteFile, fetch
from meshrun.data.sources.built_in import BuiltIn, Outline
from meshrun.data.sources.source import Examples

_FILES = {
    "train-images-idx3-ubyte.gz": 47_040_016,
    "train-labels-idx1-ubyte.gz": 60_008,
    "t10k-images-idx3-ubyte.gz": 7_840_016,
    "t10k-labels-idx1-ubyte.gz": 10_008,
}
_IMAGE_HEADER, _LABEL_HEADER = 16, 8


class _Idx(BuiltIn):
    mirrors: ClassVar[list[str]]
    checksums: ClassVar[list[str]]  # in the order of _FILES
    names: ClassVar[list[str]]  # in the order of the files' labels

    def outline(self) -> Outline:
        return Outline((28, 28, 1), sorted(self.names), train=60_000, test=10_000)

    def download(self, workspace: Workspace) -> None:
        self._files(workspace.state("downloads"))

    def read(self, cache: Path) -> tuple[Examples, Examples]:
        files = self._files(cache)
        return self._examples(*files[:2]), self._examples(*files[2:])

    def _files(self, cache: Path) -> list[Path]:
        return [
            fetch(self.source, RemoteFile(name, size, checksum), self.mirrors, cache)
            for (name, size), checksum in zip(_FILES.items(), self.checksums, strict=True)
        ]

    def _examples(self, image_file: Path, label_file: Path) -> Examples:
        images = np.memmap(image_file, np.uint8, "r", offset=_IMAGE_HEADER).reshape(-1, 28, 28, 1)
        sorted_label = np.array([sorted(self.names).index(name) for name in self.names])
        labels = sorted_label[np.fromfile(label_file, np.uint8, offset=_LABEL_HEADER)]
        return Examples(labels, lambda rows: images[rows])


class Mnist(_Idx):
    """By Yann LeCun, Corinna Cortes and Christopher Burges."""

    mirrors = [
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        "https://ossci-datasets.s3.amazonaws.com/mnist",
    ]
    checksums = [
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ]
    names = list("0123456789")


class FashionMnist(_Idx):
    """By Han Xiao, Kashif Rasul and Roland Vollgraf, of Zalando Research."""

    mirrors = [
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    ]
    checksums = [
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ]
    names = [
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ]
