import os

os.environ.setdefault("MPLBACKEND", "Agg")
# The tests already run on every core, where the threads of BLAS would only wait for one another.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
