"""The Baton service: policies, the engine that batches them, and the API around it."""

import os

import platformdirs

CACHE_DIR = platformdirs.user_cache_path("baton")

# torch fixes this folder when LeRobot is imported, and its own choice under /tmp does not outlive a reboot.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(CACHE_DIR / "compiled"))
