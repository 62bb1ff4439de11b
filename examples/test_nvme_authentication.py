"""A target admits only the right secret. Run it with `pytest --rdma-lab THIS_FILE`."""

import pytest

from rdmapy import nvme

ME = "nqn.2026-12.test:me"


def test_only_the_right_secret_logs_in(scripted_target):
    ours, theirs, wrong = (nvme.Secret.generate() for _ in range(3))
    scripted_target.set_secrets(ME, dhchap_secret=ours, dhchap_controller_secret=theirs)
    address, port, nqn = scripted_target.address, scripted_target.port, scripted_target.subsystem

    def connect(**secrets):
        return nvme.connect(address, port=port, subsystem=nqn, host_nqn=ME, **secrets)

    with connect(dhchap_secret=ours, dhchap_controller_secret=theirs) as ctrl:
        assert ctrl.authentication.mutual
    with pytest.raises(nvme.AuthenticationError):
        connect(dhchap_secret=wrong)
