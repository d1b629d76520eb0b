"""What the tests share: operands, plans, the slow oracle and stand-ins for hardware."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
SHARED = ROOT.parent / "shared" / "recordings"  # other people's recordings, which the project may not hold
