"""Management datagrams on every partition of a port, through one queue pair for each P_Key."""

from rdmapy.gsi._port import GsiPort
from rdmapy.gsi._records import GsiStats, Message, Partition, SendCompletion
from rdmapy.gsi._table import UnknownPKey

__all__ = ["GsiPort", "GsiStats", "Message", "Partition", "SendCompletion", "UnknownPKey"]
