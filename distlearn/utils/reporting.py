"""What a running fit reports: log records, and the names of its tasks on Dask's dashboard."""

import logging
import re
import uuid

# INFO reports stages, and DEBUG reports decisions.
logger = logging.getLogger("distlearn")


def build_task_label(stage: str) -> str:
    """Return the name under which Dask groups the tasks of `stage`, such as "loss_sums/1"."""
    # Dask cuts a name at the first word that has a character other than a letter, or that it
    # takes for a hash: eight letters, of which the first is in a to f.
    words = dict.fromkeys(re.findall("[A-Za-z]+", f"distlearn {stage}"))
    return re.sub(r"\b[a-f]\w{7}\b", lambda match: match[0].title(), "-".join(words))


def build_task_name(stage: str) -> str:
    """Return a unique name, since Dask takes tasks with equal names to have equal results."""
    return f"{build_task_label(stage)}-{uuid.uuid4().hex}"
