"""The names that `import meshrun` offers."""

from meshrun.config.workspace import Workspace
from meshrun.data.dataset import Dataset, load_dataset
from meshrun.formats.prepared import PreparedData
from meshrun.hardware.machine import Hardware
from meshrun.planning.detection import detect_hardware
from meshrun.planning.job import Job, load
from meshrun.retraining.attempt import Retraining
from meshrun.retraining.rollback import rollback
from meshrun.retraining.starting import retrain, start_retraining
from meshrun.runs.resuming import resumed, unfinished_run
from meshrun.runs.run import Run
from meshrun.services.flow_logs import log_to_prefect
from meshrun.sharding.plan import Plan
from meshrun.studies.comparison import Comparison, compare, start_comparison
from meshrun.studies.regression import NotOkError, regress
from meshrun.studies.sweeping.starting import start_sweep, sweep
from meshrun.studies.sweeping.sweep import Sweep
from meshrun.studies.tuning.search import tune
from meshrun.studies.variants import Grid, Variant, expand
from meshrun.studies.verification import verify
from meshrun.versioning.datasets import download, prepare
from meshrun.versioning.revisions import checked_out
from meshrun.workflows.clean import clean
from meshrun.workflows.evaluate import evaluate
from meshrun.workflows.export import export
from meshrun.workflows.generate import generate
from meshrun.workflows.join import join
from meshrun.workflows.listing import find_run, list_runs
from meshrun.workflows.predict import predict
from meshrun.workflows.report import report
from meshrun.workflows.restore import restore
from meshrun.workflows.steps import plan, start_run
from meshrun.workflows.train import train

__all__ = [
    "Comparison",
    "Dataset",
    "Grid",
    "Hardware",
    "Job",
    "NotOkError",
    "Plan",
    "PreparedData",
    "Retraining",
    "Run",
    "Sweep",
    "Variant",
    "Workspace",
    "checked_out",
    "clean",
    "compare",
    "detect_hardware",
    "download",
    "evaluate",
    "expand",
    "export",
    "find_run",
    "generate",
    "join",
    "list_runs",
    "load",
    "load_dataset",
    "log_to_prefect",
    "plan",
    "predict",
    "prepare",
    "regress",
    "report",
    "restore",
    "resumed",
    "retrain",
    "rollback",
    "start_comparison",
    "start_retraining",
    "start_run",
    "start_sweep",
    "sweep",
    "train",
    "tune",
    "unfinished_run",
    "verify",
]
