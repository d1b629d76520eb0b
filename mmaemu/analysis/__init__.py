"""Explaining results: what produced them, where their bits went, and what a black box computes."""

from mmaemu.analysis.identification import identify
from mmaemu.analysis.inference import ProbeError, probe
from mmaemu.analysis.matches import Match, Matches, Nearest
from mmaemu.analysis.traces import Trace
from mmaemu.analysis.tracing import trace
from mmaemu.analysis.triton_order import triton_fp16

__all__ = ["Match", "Matches", "Nearest", "ProbeError", "Trace", "identify", "probe", "trace", "triton_fp16"]
