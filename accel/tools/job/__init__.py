"""Starts a job's processes on this host, and says how the job ended."""

from accel.tools.job.failures import JobFailedError, JobSignalledError
from accel.tools.job.options import OPTIONS, Options, read_options
from accel.tools.job.start import available_cores, job_folder, run_job, start_by_hand, threads_for

__all__ = [
    "OPTIONS",
    "JobFailedError",
    "JobSignalledError",
    "Options",
    "available_cores",
    "job_folder",
    "read_options",
    "run_job",
    "start_by_hand",
    "threads_for",
]
