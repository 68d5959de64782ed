"""An audit's settings are declared once, and its help shows them all."""

import doctest
import inspect
import pydoc
import re
from dataclasses import dataclass

import pytest
import torch

import lightning_xai as xai

AUDITS = [
    cls
    for name in xai.__all__
    if isinstance(cls := getattr(xai, name), type) and getattr(cls, "prefix", None)
]


@pytest.mark.parametrize("audit", AUDITS)
def test_help_describes_every_argument_once_with_an_example_that_runs(audit):
    arguments = list(inspect.signature(audit).parameters)
    assert {"max_samples", "shifts", "report_dir"} < set(arguments)
    assert sorted(re.findall(r"^    (\w+): ", audit.__doc__, re.MULTILINE)) == sorted(arguments)
    assert "The most samples of each split" in pydoc.render_doc(audit)
    torch.manual_seed(0)
    example = doctest.DocTestParser().get_doctest(audit.__doc__, {}, audit.__name__, None, None)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


def test_a_field_of_an_outside_audit_is_an_argument_and_is_recorded():
    @dataclass(eq=False)
    class Above(xai.Audit):
        level: float = 0.5

        def observe(self, probe):
            return {"share": probe.inputs.values[:, 0] > self.level}

    rows = torch.tensor([[0.1, 0], [0.3, 0], [0.6, 0], [0.9, 0]])
    report = xai.evaluate(torch.nn.Identity(), [rows], [Above(0.2, max_samples=9)], {})
    assert report.scalars() == {"above/id/share": 0.75}
    assert report.sections[0].settings["level"] == 0.2
    with pytest.raises(ValueError, match="max_samples"):
        Above(max_samples=0)


def test_a_subclass_may_set_its_own_default_for_a_common_setting():
    class Small(xai.Calibration):
        max_samples = 4

    assert (Small().max_samples, Small(max_samples=7).max_samples) == (4, 7)
