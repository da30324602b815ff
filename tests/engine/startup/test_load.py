from slipstream_engine.platform import progress
from tests.support import scoring


def test_a_start_gives_its_stages_the_kinds_that_the_supervisor_acts_on(tiny_folder):
    stages = []
    with progress.listening(stages.append):
        executor = scoring.load(tiny_folder)
    assert {x.name for x in stages if x.kind == "open_devices"} == {"opening the CPU"}
    assert {x.name for x in stages if x.kind == "run_programs"} == {
        "compiling programs",
        "running each program once",
    }
    assert list(executor.programs) == [("forward", scoring.STEP)]  # As `select_programs` asked.
