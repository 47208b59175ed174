"""tests/model/test_overflow.py on the card."""

from tests.gpu.card import REAL_ONLY, T4
from tests.model import test_overflow as on_the_cpu
from tests.model.test_overflow import loads, loud, run  # noqa: F401


@T4
def test_training_goes_on_in_fp32(run, loud, loads, capsys):  # noqa: F811
    on_the_cpu.test_training_goes_on_in_fp32_and_so_does_a_resume(run, loud, loads, capsys)


@REAL_ONLY
def test_a_result_from_another_card(run, loud, loads, capsys):  # noqa: F811
    on_the_cpu.test_a_result_from_another_card_answers_and_is_measured_in_fp32(run, loud, loads, capsys)
