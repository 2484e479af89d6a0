"""Model packs, their weight files, and the backends that run them."""

import os

# ONNX Runtime stores a device ID and sends telemetry unless this variable is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
