"""Which files in a run folder meshrun wrote. Any other is the user's, and is never removed."""

import re
from pathlib import Path

from meshrun.runs.summaries import RunSummary

_OF_A_RUN = re.compile(
    r"(run|result|digest|mlflow|profile)\.json|events\.jsonl|model\.(keras|npz)|trace\.zip"
    r"|(plan|class_counts|class_scores|confusion_matrix|mistakes)\.(json|png)|samples\.png"
    r"|(predictions|probe|examples)\.npz|decision\.(json|md)|worker(-\d+)?\.log|slurm"
    r"|(samples|mistakes|generated|highest_losses)\.(json|txt)"
    r"|\.(lock|tidying|writing|reserve|died|beginning|hosts)|\.(draft|replaced)-.*"
)
_OF_A_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
TRIALS = "trials.json"
_OF_A_STUDY = (TRIALS, "report.html", "report.csv")
_OF_CHECKPOINTS = re.compile(r"step-\d+(\.damaged)?|initial\.npz|\.(draft|old|replaced)-.*")


def own_files(run: RunSummary) -> list[Path]:
    """Files and whole folders, without a study's children. Its locks come last."""
    files = [path for path in _entries(run.path) if _OF_A_RUN.fullmatch(path.name)]
    if run.is_study:
        names = (*_OF_A_STUDY, f"{run.kind_of_study}.json", f"{run.kind_of_study}.txt")
        files += [path for path in _entries(run.path) if path.name in names]
    files += [path for path in _entries(run.folder.tokenizer) if path.name in _OF_A_TOKENIZER]
    copied = {run.folder.code / name for name in (run.record.code if run.record else ())}
    files += _of_code(run.folder.code, copied) + own_checkpoints(run)
    return sorted(set(files), key=lambda path: (path.name in (".lock", ".tidying"), path))


def own_checkpoints(run: RunSummary) -> list[Path]:
    """In an order that leaves the rest usable: the oldest step first, the initial weights last."""
    own = (p for p in _entries(run.folder.checkpoints) if _OF_CHECKPOINTS.fullmatch(p.name))
    return sorted(own, key=lambda path: (path.suffix == ".npz", path))


def _of_code(folder: Path, copied: set[Path]) -> list[Path]:
    found = []
    for path in _entries(folder):
        is_own = path in copied or path.name == "__pycache__"
        found += [path] if is_own else _of_code(path, copied)
    return found


def _entries(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if folder.is_dir() and not folder.is_symlink() else []
