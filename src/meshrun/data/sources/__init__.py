"""The sources that `datasets.<name>.source` can name. A new one is a file and a line here."""

from meshrun.data.sources.idx import FashionMnist, Mnist
from meshrun.data.sources.mnist_5k import Mnist5k
from meshrun.data.sources.source import Source
from meshrun.data.sources.synthetic import Synthetic

SOURCES: dict[str, type[Source]] = {
    "mnist": Mnist,
    "fashion-mnist": FashionMnist,
    "mnist-5k": Mnist5k,
    "synthetic": Synthetic,
}

__all__ = ["SOURCES", "Source"]
