"""Time flowopt beside its peers in one run, check that the answers agree, and print the ratios."""

import argparse
import importlib

GROUPS = [
    "schemes",
    "rules",
    "vectors",
    "flows",
    "startup",
    "studies",
    "learning",
    "variables",
    "untuned",
    "features",
    "memory",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", metavar="GROUP[.JOB]", help=f"any of {', '.join(GROUPS)} (default: all)")
for choice in parser.parse_args().groups or GROUPS:
    group, _, wanted = choice.partition(".")
    if group not in GROUPS:
        parser.error(f"there is no group {group!r}")
    for job in importlib.import_module(f"benchmarks.{group}").JOBS:
        if wanted in job.__name__:
            print(f"\n{group}.{job.__name__}: {job.__doc__}", flush=True)
            job()
