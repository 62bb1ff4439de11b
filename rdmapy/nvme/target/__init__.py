"""An NVMe-oF target that misbehaves on request.

`server` runs the thread, and makes a `queue` of each connection. A queue turns each capsule into a
`task`, which `fabrics`, `admin` or `blocks` carries out, as bent by the `plan` that `rules` made.
They see only bytes: RDMA is behind `transport.link`.
"""
