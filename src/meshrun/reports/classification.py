"""Write a classifier's reports on its training data and its test split into its run folder."""

from dataclasses import replace

from meshrun.cache_files import write_cached_json
from meshrun.formats.events import Evaluated, Sampled
from meshrun.formats.prepared import PreparedData
from meshrun.formats.run_folder import RunFolder
from meshrun.reports import digest
from meshrun.reports.classes import DATA_REPORTS, SCORE_REPORTS, report_data, report_scores
from meshrun.reports.mistakes import REPORTS, report_mistakes


def report_training_data(folder: RunFolder, data: PreparedData) -> Sampled:
    if data.kind != "images":
        return Sampled()
    report_data(data, folder.path)
    return Sampled(files=DATA_REPORTS)


def report_test(folder: RunFolder, data: PreparedData, evaluated: Evaluated) -> Evaluated:
    """Returns the event, with the files that were written."""
    if data.kind != "images":
        return evaluated
    report_mistakes(folder, data)
    scores = {name.removeprefix("test_"): value for name, value in evaluated.scores.items()}
    by_class = {"examples": evaluated.test_examples, **scores, "classes": evaluated.test_classes}
    report_scores(by_class, folder.path)
    write_cached_json(folder.digest, digest.make_digest(folder, data, evaluated))
    return replace(evaluated, files=[*REPORTS, *SCORE_REPORTS, folder.digest.name])
