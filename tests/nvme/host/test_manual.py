import re
from pathlib import Path

import pytest

from rdmapy import nvme

MANUAL = Path(__file__).parents[3] / "docs" / "nvme.md"


@pytest.mark.lab_only
def test_the_manual_s_examples_run(ns):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert len(examples) == 5
    for example in examples:
        exec(example.replace("duration=1", "count=40"), {"nvme": nvme, "ns": ns})
