"""Write a run's reports on its training data and its test split into its folder."""

from dataclasses import replace

from meshrun.cache_files import write_cached_json
from meshrun.formats.events import Evaluated, Sampled
from meshrun.formats.prepared import PreparedData
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.tokens import Tokens
from meshrun.reports import digest, language
from meshrun.reports.classes import SCORE_REPORTS, report_data, report_scores
from meshrun.reports.mistakes import report_mistakes


def report_training_data(folder: RunFolder, data: PreparedData, tokens: Tokens | None) -> Sampled:
    if tokens and folder.read_record().is_language_model:
        return Sampled(files=language.report_rows(folder, tokens))
    return Sampled(files=report_data(data, folder.path))


def report_test(
    folder: RunFolder, data: PreparedData, tokens: Tokens | None, evaluated: Evaluated
) -> Evaluated:
    """Returns the event, with the files that were written."""
    if tokens and folder.read_record().is_language_model:
        files = language.report_test(folder, tokens)
    else:
        files = [*report_mistakes(folder, data), *SCORE_REPORTS]
        scores = {name.removeprefix("test_"): value for name, value in evaluated.scores.items()}
        each = {"examples": evaluated.test_examples, **scores, "classes": evaluated.test_classes}
        report_scores(each, folder.path)
    write_cached_json(folder.digest, digest.make_digest(folder, data, evaluated))
    return replace(evaluated, files=[*files, folder.digest.name])
