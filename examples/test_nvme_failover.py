"""I/O goes on when its path fails. Run with `pytest --rdma-lab`."""

from rdmapy import nvme


def test_io_outlasts_its_path(kernel_target):
    ports = [kernel_target.ports[0], kernel_target.add_port()]
    addresses = [(port.address, port.port) for port in ports]
    with nvme.connect_paths(addresses, subsystem=kernel_target.subsystem) as paths:
        ns, (first, second) = paths.namespace(1), paths.paths
        load = ns.run_load(count=100, write_fraction=1, verify=True)
        assert ns.path is first

        ports[0].stop()
        ns.verify(load)
        assert ns.path is second

        ports[0].start()
        ports[1].set_ana_state(nvme.ANAState.NON_OPTIMIZED)
        paths.wait_until(lambda: ns.path is first)
        ns.verify(load)
        print(*paths.events, sep="\n")
