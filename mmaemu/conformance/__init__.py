"""Checking a GPU's instructions against their preset, every kernel against the reference, and records of such runs."""

from mmaemu.conformance.checks import Check, run_jobs
from mmaemu.conformance.functions import function_jobs
from mmaemu.conformance.instructions import instruction_jobs
from mmaemu.conformance.kernels import kernel_jobs
from mmaemu.conformance.records import Record, Sample

__all__ = ["Check", "Record", "Sample", "function_jobs", "instruction_jobs", "kernel_jobs", "run_jobs"]
