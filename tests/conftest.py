import os

# Set before torch and pygame load, and inherited by the tests' subprocesses.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ.pop("RLCORE_TRACEBACK", None)
