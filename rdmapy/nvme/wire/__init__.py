"""The records of NVMe over RDMA, shared by the host and the target. Nothing here needs a device.

Records hold their fields as the wire does, so a zero-based count stays zero-based and a script
can send any value that fits. Properties give the same facts in plain units.
"""
