import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
