import os

# TRL's trainers report to the hub when they are made.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("RLHF_EXT_PATCH", None)
