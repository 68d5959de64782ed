"""The tasks, a file each."""

from lightning_xai.tasks.classification import Classification
from lightning_xai.tasks.regression import Regression

TASKS = {task.name: task for task in (Classification, Regression)}
