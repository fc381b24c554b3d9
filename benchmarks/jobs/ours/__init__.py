"""jaxfm's side. Encoding and compiling are timed; importing is not, nor reading unless a job takes paths."""

from benchmarks.jobs.ours.files import from_file, read, stream
from benchmarks.jobs.ours.fitting import device, fit, kernel, matmul_peak, nuts
from benchmarks.jobs.ours.matrix import interfaces
from benchmarks.jobs.ours.predicting import scoring, serving
from benchmarks.jobs.ours.ranking import catalogue, rank
from benchmarks.jobs.ours.updating import online, updated

__all__ = [
    "catalogue",
    "device",
    "fit",
    "from_file",
    "interfaces",
    "kernel",
    "matmul_peak",
    "nuts",
    "online",
    "rank",
    "read",
    "scoring",
    "serving",
    "stream",
    "updated",
]
