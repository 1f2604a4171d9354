"""LeRobot checkpoints, and our forward pass for each model family."""

import logging
import os

# LeRobot imports diffusers, and diffusers torchao. Both print warnings about code that Baton does not run.
os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in str(record.msg))
