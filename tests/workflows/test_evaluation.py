"""Which examples `meshrun evaluate` scores. Running the model is tested with the doors."""

import pytest

from meshrun import InputError
from meshrun.runs.saved_model import SavedModel
from meshrun.workflows.evaluation import photos as evaluation
from meshrun.workflows.evaluation.datasets import dataset_for
from tests.photos import album, splits_of, write


def scored(bare, data, name, split=None):
    card = {
        "classes": data.classes,
        "image_shape": data.image_shape,
        "recipe": data.manifest["recipe"],
    }
    trained = SavedModel(bare.root, None, card, bare, bare.root)
    dataset = dataset_for(name, trained)
    with evaluation._collection(dataset, trained) as collection:
        return sorted(
            e.path for e in evaluation._chosen(collection.examples, split, dataset, trained)[1]
        )


def test_the_photos_that_a_model_was_trained_on_are_split_as_they_were(bare, prepare, monkeypatch):
    write(bare.root / "photos", album(range(60)))
    data = prepare(group=r"\d", test=0.3)
    monkeypatch.chdir("data")
    for name in ("own", "../photos"):
        assert scored(bare, data, name) == sorted(data.origin["paths"]["test"])
    assert scored(bare, data, "own", "val") == sorted(data.origin["paths"]["validation"])
    assert scored(bare, data, "own", "all") == sorted(splits_of(data))


def test_without_its_images_only_a_named_data_set_falls_back_on_prepared_data(bare, prepare):
    files, table = album(prefix="images/"), bare.root / "labels.csv"
    table.write_text("".join(f"{path},{path.split('/')[1]}\n" for path in files))
    write(bare.root, files)
    data = prepare(source="csv", path=str(table))
    (bare.root / "images").rename(bare.root / "away")
    assert scored(bare, data, "own") == sorted(data.origin["paths"]["test"])
    with pytest.raises(InputError, match="none of the images"):
        scored(bare, data, str(table))
    assert table.is_file()
