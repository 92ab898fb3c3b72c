"""Models that turn a text into a vector."""

import os

# Both libraries read these when they are first imported, and onnxruntime reports home at once.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
