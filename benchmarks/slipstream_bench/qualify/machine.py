"""The stage that runs `slipstream doctor`'s checks."""

import os
import re

from slipstream_bench.qualify.stage import Findings, StageContext
from slipstream_bench.results.records import Check
from slipstream_server.cli.doctor_checks import System, examine

_RUNTIME_VARIABLE = re.compile(r"(LIB|CLOUD_)?TPU_|XLA_|JAX_|PJRT_|CUDA_VISIBLE")
# Only these variables' values are shown. The others may hold a host's name or a path.
_HARMLESS_VARIABLE = re.compile(r"_(BOUNDS|TYPE|TOPOLOGY|CHIPS|ID|QUERY|PLATFORMS|FRACTION)$")


def doctor(context: StageContext) -> Findings:
    for subject, finding in examine(System.current()).items():
        if finding.level == "ok":
            yield Check(subject, "passed", finding.fact)
        else:
            detail = f"{finding.fact}. {finding.remedy}"
            yield Check(subject, "failed" if finding.level == "fail" else "note", detail)
    variables = [
        f"{name}={value}" if _HARMLESS_VARIABLE.search(name) else name
        for name, value in sorted(os.environ.items())
        if _RUNTIME_VARIABLE.match(name)
    ]
    if variables:
        yield Check("The runtime's variables", "note", " ".join(variables))
