"""The table of tasks. A new kind of output is one file, and one row here."""

from cnnviz_cli.models.model import Model
from cnnviz_cli.tasks.boxes.task import Boxes
from cnnviz_cli.tasks.classes.task import Classes, Values
from cnnviz_cli.tasks.masks.task import Segmentation
from cnnviz_cli.tasks.task import Task

# The first that fits is taken. `Task` itself serves independent sigmoids and bare scores.
TASKS: list[type[Task]] = [Boxes, Segmentation, Classes, Values, Task]


def task_of(model: Model) -> Task:
    return next(task for task in TASKS if task.fits(model.head))(model)
