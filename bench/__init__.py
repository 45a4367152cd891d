"""The benchmarks. They also run from a checkout that is not installed."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "kernels"))
