import os

from tests.support.processes import run_python


def test_names_load_and_the_first_device_call_names_the_package(tmp_path):
    (tmp_path / "libibverbs.so.1").touch()  # the loader finds this first, and cannot use it
    script = """
        import rdmapy

        for name in rdmapy.__all__:
            getattr(rdmapy, name)
        print(rdmapy.RemoteBuffer(1, 2, 3).pack().hex())
        for call in (rdmapy.list_devices, rdmapy.open_device, lambda: rdmapy.open_device("mlx5_0")):
            try:
                call()
            except rdmapy.RdmaUnavailable as error:
                print(repr(str(error)))
    """
    done = run_python(script, env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}, check=True)

    packed, *errors = done.stdout.splitlines()
    assert packed.startswith("524201")
    assert len(errors) == 3
    assert all("apt install libibverbs1" in error and "dnf install" in error for error in errors)
