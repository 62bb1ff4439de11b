"""Management datagrams on every partition of a port, through one queue pair for each P_Key."""

from rdmapy._base.exports import publish
from rdmapy.gsi.port import GsiPort
from rdmapy.gsi.records import GsiStats, Message, Partition, SendCompletion
from rdmapy.gsi.table import UnknownPKey

__all__ = ["GsiPort", "GsiStats", "Message", "Partition", "SendCompletion", "UnknownPKey"]

publish(__name__)
