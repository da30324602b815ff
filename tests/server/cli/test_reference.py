from pathlib import Path

from slipstream_server.cli.reference import reference_page

PAGE = Path(__file__).parents[3] / "docs/reference.md"


def test_the_reference_is_up_to_date():
    assert PAGE.read_text() == reference_page(), "run `make reference`"
