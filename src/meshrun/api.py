"""The names that `import meshrun` offers."""

from meshrun.config.workspace import Workspace
from meshrun.data.prepared import PreparedData
from meshrun.hardware.machine import Hardware
from meshrun.pipeline.data import download, prepare
from meshrun.pipeline.detection import detect_hardware
from meshrun.pipeline.job import Dataset, Job, load, load_dataset
from meshrun.pipeline.planning import plan
from meshrun.pipeline.run import Run, start_run
from meshrun.pipeline.whole import train
from meshrun.services.flow_logs import log_to_prefect
from meshrun.sharding.plan import Plan

__all__ = [
    "Dataset",
    "Hardware",
    "Job",
    "Plan",
    "PreparedData",
    "Run",
    "Workspace",
    "detect_hardware",
    "download",
    "load",
    "load_dataset",
    "log_to_prefect",
    "plan",
    "prepare",
    "start_run",
    "train",
]
