"""The sources that `datasets.<name>.source` can name. A new one is a file and a line here."""

from meshrun.data.sources.csv import Csv
from meshrun.data.sources.folder import Folder
from meshrun.data.sources.idx import FashionMnist, Mnist
from meshrun.data.sources.mnist_5k import Mnist5k
from meshrun.data.sources.npz import Npz
from meshrun.data.sources.shakespeare import Shakespeare
from meshrun.data.sources.source import Source
from meshrun.data.sources.stored import Stored
from meshrun.data.sources.synthetic import Synthetic
from meshrun.data.sources.text import OwnText
from meshrun.data.sources.tfds import Tfds
from meshrun.data.sources.tokens import TokenIds

SOURCES: dict[str, type[Source]] = {
    "mnist": Mnist,
    "fashion-mnist": FashionMnist,
    "mnist-5k": Mnist5k,
    "synthetic": Synthetic,
    "folder": Folder,
    "csv": Csv,
    "npz": Npz,
    "tfds": Tfds,
    "shakespeare": Shakespeare,
    "text": OwnText,
    "tokens": TokenIds,
    "dvc": Stored,
}

__all__ = ["SOURCES", "Source"]
