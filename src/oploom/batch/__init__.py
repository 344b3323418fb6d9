"""OpenAI's batch files. `Job` keeps the files; whoever answers a line knows nothing of them."""

from oploom.batch.answering import ModelAnswerer
from oploom.batch.job import Job, open_job
from oploom.batch.ledger import Tally
from oploom.batch.results import Result

__all__ = ["Job", "ModelAnswerer", "Result", "Tally", "open_job"]
