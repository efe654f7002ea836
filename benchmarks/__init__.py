"""cukern beside its peers, on the GPU. See docs/performance.md."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "notebooks"))  # for the examples' `models`
