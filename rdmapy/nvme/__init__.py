"""NVMe over Fabrics on RDMA, for tests: a host, a target, and the records that they exchange."""
