"""The order in which test files are handed to the workers.

xdist would start with the files that have the most tests. The slowest files have few, so one of
them would run alone at the end.
"""

# Files and folders, the slowest first. All others follow.
_SLOWEST = [
    "tests/server/multihost/test_hosts.py",
    "tests/deploy/test_notebook.py",
    "tests/bench/commands/",
    "tests/test_smollm2.py",
    "tests/engine/runtime/",
    "tests/tpu/",
    "tests/server/processes/",
    "tests/server/launch/",
    "tests/engine/",
    "tests/server/routing/",
    "tests/server/orchestrator/",
    "tests/server/cli/",
    "tests/server/api/",
    "tests/deploy/",
]


def rank(test):
    matches = (index for index, start in enumerate(_SLOWEST) if test.nodeid.startswith(start))
    return next(matches, len(_SLOWEST))
