from .batches import Plan as Plan
from .folder import SavedRun as SavedRun
from .folder import load_run as load_run
from .folder import recipe_of as recipe_of
from .run import Run as Run
from .run import open_run as open_run
from .seeds import seeded as seeded
from .task import Task as Task
