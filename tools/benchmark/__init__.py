"""The benchmark behind tools/bench_kernels.py.

problems, sweep (what to measure) -> runner (check bits, then measure) -> results (JSON, and as text) -> page
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
