"""An NVMe-oF target that misbehaves on request.

The `catalog` has what is served: subsystems, and apart from them the `ports` that lead there.
`server` runs the thread, and makes a `queue` of each connection. A queue turns each capsule into a
`task`, which `fabrics`, `admin` or `blocks` carries out, as bent by the `plan` that `rules` made.
`access` decides whether it may reach its namespace. They see only bytes: RDMA is behind
`transport.link`.
"""
