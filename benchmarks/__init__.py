"""flowopt beside its peers. Run `python -m benchmarks --help`."""

import os

# JAX reads these on import. With a device for each core, it can share a batch among them all.
os.environ["JAX_ENABLE_X64"] = "1"
os.environ["JAX_NUM_CPU_DEVICES"] = os.environ.get("NUMBA_NUM_THREADS", str(os.cpu_count()))
