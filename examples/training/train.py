"""The README's training job. It fits a line on the CPU, so it needs no library and no real GPU."""

import json
import os
from pathlib import Path

POINTS = [(x, 3 * x) for x in (1, 2, 3)]

print("GPUs for this job:", os.environ.get("CUDA_VISIBLE_DEVICES"))
slope = 0.0
for _ in range(100):
    slope -= 0.05 * sum((slope * x - y) * x for x, y in POINTS)

Path("results").mkdir(exist_ok=True)
Path("results/model.json").write_text(json.dumps({"slope": round(slope, 3)}) + "\n")
