"""How a run can end."""

import numpy as np

NAMES = np.array(["done", "left_domain", "diverged", "singular", "max_steps", "failed", "imprecise"])
DONE, LEFT_DOMAIN, DIVERGED, SINGULAR, MAX_STEPS, FAILED, IMPRECISE = range(len(NAMES))
# A flow that is still moving at this time has no rest.
END_OF_TIME = 1e200

CAUSES = {
    "left_domain": "left the domain",
    "diverged": "diverged",
    "singular": "met a singular metric",
    "max_steps": "ran out of steps",
    "failed": "failed",
    "imprecise": "outran the precision of float64",
}
