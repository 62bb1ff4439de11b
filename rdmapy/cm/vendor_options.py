"""Enhanced connection establishment (ECE), in which two adapters agree on their vendor's options.

librdmacm does this only for the queue pairs that it makes itself. A device without ECE refuses
the query, and then nothing is offered or set.
"""

from __future__ import annotations

from rdmapy._native import Pointer, ffi, lib


def _own(qp: Pointer) -> Pointer | None:
    options = ffi.new("struct ibv_ece *")
    return None if lib.ibv_query_ece(qp, options) or not options.vendor_id else options


def offer(cm_id: Pointer, qp: Pointer) -> None:
    """Put the queue pair's present options in the next request or reply."""
    if (own := _own(qp)) is not None:
        lib.rdma_set_local_ece(cm_id, own)


def adopt(cm_id: Pointer, qp: Pointer) -> None:
    """Give the queue pair what the peer has offered, or no options if that was another vendor."""
    theirs = ffi.new("struct ibv_ece *")
    if (own := _own(qp)) is not None and not lib.rdma_get_remote_ece(cm_id, theirs):
        own.options = theirs.options if theirs.vendor_id == own.vendor_id else 0
        lib.ibv_set_ece(qp, own)
