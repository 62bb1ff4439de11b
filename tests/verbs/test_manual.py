import re

import pytest

from tests.support.processes import ROOT


@pytest.mark.device
def test_the_examples_of_the_manual_page_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/verbs.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(examples), names)
    assert names["device"].closed
