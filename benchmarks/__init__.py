"""Scripts that measure speed, memory and accuracy. Run each as `python -m benchmarks.FOLDER.NAME`."""

import sys
from pathlib import Path

# The benchmarks train the tutorials' model.
sys.path.append(str(Path(__file__).parent.parent / "tutorials"))
