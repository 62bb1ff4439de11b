import subprocess
import sys

import pytest

from rdmapy import nvme


def test_every_public_name_resolves_and_is_listed():
    assert sorted(nvme.__all__) == dir(nvme)
    assert all(getattr(nvme, name) is not None for name in nvme.__all__)
    assert set(nvme.__all__) <= set(dir(nvme))


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Comand"):
        _ = nvme.Comand


def test_importing_the_package_loads_none_of_its_modules():
    script = "import sys, rdmapy.nvme; print([m for m in sys.modules if 'rdmapy.nvme.' in m])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
