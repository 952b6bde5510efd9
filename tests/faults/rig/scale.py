"""How long the random tests run, from the variables of `make test-faults`."""

import os

LONG = bool(os.environ.get("STEPRELAY_FAULTS_LONG"))
SEED = int(os.environ.get("STEPRELAY_FAULTS_SEED") or 0)


def seeds(short, long):
    """One for each round of a test."""
    return range(1000 * SEED, 1000 * SEED + (long if LONG else short))
