import os
import tempfile

# Set before torch and pygame load, and inherited by the tests' subprocesses.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("RLCORE_TRACEBACK", None)
# Or each of the tests' many subprocesses would compile the whole library again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The tests sign with a key of their own, and leave the account's alone.
os.environ.pop("RLCORE_TRUST", None)
_KEYS = tempfile.TemporaryDirectory(prefix="rlcore-key-")
os.environ["RLCORE_KEY_FILE"] = os.path.join(_KEYS.name, "signing.key")
