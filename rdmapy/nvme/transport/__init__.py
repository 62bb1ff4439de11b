"""The only NVMe code that knows RDMA."""
