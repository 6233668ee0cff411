"""No kill or power cut loses or tears an acknowledged message. scripts/drill is the long form."""

import pytest

from harness.disk import FORMAT
from harness.drill import PROGRAMS, drill_on


def test_killing_each_program_under_load_loses_nothing() -> None:
    with drill_on(None) as drill:
        for program in PROGRAMS:
            drill.kill(program, after_messages=40)
        assert drill.totals["copies delivered"] > 40 * len(PROGRAMS)


@pytest.mark.root
@pytest.mark.parametrize("file_system", FORMAT)
def test_a_power_cut_under_load_loses_nothing(file_system: str) -> None:
    with drill_on(file_system) as drill:
        drill.cut_power(after_messages=100)
        drill.cut_power(after_messages=100, held=True)
        assert drill.totals["copies delivered"] > 200
