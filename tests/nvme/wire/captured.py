"""Bytes captured between the NVMe host and target of Linux 6.1, over Soft-RoCE."""


def _sparse(size, pieces):
    data = bytearray(size)
    for offset, piece in pieces.items():
        piece = bytes.fromhex(piece) if isinstance(piece, str) else piece
        data[offset : offset + len(piece)] = piece
    return bytes(data)


CM_REQUEST = _sparse(56, {4: "20001f"})
ADMIN_CONNECT = _sparse(
    64, {0: "7f40000001", 25: "a0164226bd1aff000400bc2800004f000000001f0000008813"}
)
ADMIN_CONNECT_DATA = _sparse(
    1024,
    {
        0: "11111111222233334444555555555555ffff",
        256: b"nqn.2026-12.test:open",
        512: b"nqn.2026-12.test:host",
    },
)
IO_CONNECT_CAPSULE = _sparse(
    1088,
    {
        0: "7f40000001",
        33: "04",
        39: "01000001000f",
        64: "1111111122223333444455555555555501",
        320: b"nqn.2026-12.test:open",
        576: b"nqn.2026-12.test:host",
    },
)
GET_CAP = _sparse(64, {0: "7f40010004", 39: "4001"})
CAP_COMPLETION = _sparse(16, {0: "7f00000f200800000200000001"})
SET_CC_ENABLE = _sparse(64, {0: "7f400120", 39: "400000000014000000610046"})
SET_CC_SHUTDOWN = _sparse(64, {0: "7f400040", 39: "400000000014000000614046"})
GET_CSTS = _sparse(64, {0: "7f40003004", 39: "40000000001c"})
IDENTIFY_CONTROLLER = _sparse(64, {0: "064016", 25: "d0a04426bd1aff001000bd2800004f01"})
CONTROLLER = _sparse(
    4096,
    {
        4: "65323233386436326330353037313539346139344c696e7578202020202020202020202020202020",
        44: "2020202020202020202020202020202020202020362e312e302d3539060000000b080100000301",
        93: "09000041",
        111: "01",
        258: "030303077f",
        320: "0a",
        342: "0a1f8000000080",
        512: "66440004000400000c0000000001",
        531: "0100000000050010000004",
        768: b"nqn.2026-12.test:open",
        1792: "0401000001",
        1803: "01",
        2048: "c40900001000000004",
    },
)
DISCOVERY_CONTROLLER = _sparse(
    4096,
    {
        4: b"15356390b33b7484942fLinux                                   6.1.0-59",
        78: "0100000301",
        95: "80",
        111: "02",
        261: "04",
        515: "04",
        536: "050010",
        768: b"nqn.2014-08.org.nvmexpress.discovery",
    },
)
GET_SMART_LOG = _sparse(64, {0: "02400700ffffffff", 25: "56e14226bd1aff000200c02800004f02007f"})
SET_QUEUE_COUNT = _sparse(64, {0: "094018", 39: "4007"})
QUEUE_COUNT_COMPLETION = _sparse(16, {0: "7f007f", 8: "0d00000018"})
SET_ASYNC_EVENTS = _sparse(64, {0: "094008", 39: "400b0000000009"})
ASYNC_EVENT_REQUEST = _sparse(64, {0: "0c401f", 39: "40"})
NAMESPACE_LIST = _sparse(4096, {0: "01"})
IDENTIFY_DESCRIPTORS = _sparse(64, {0: "0640071001", 25: "c0a64426bd1aff001000c32800004f03"})
DESCRIPTORS = _sparse(4096, {0: "03100000cbb3916ba5034c65967fb1bbe707529b0401"})
NAMESPACE = _sparse(
    4096, {2: "02", 10: "02", 18: "02", 24: "12", 30: "01", 68: "070007", 92: "01", 130: "09"}
)
READ = _sparse(64, {0: "02400f0001", 25: "90bf4126bd1aff001000564800004f18", 48: "07"})
READ_COMPLETION = _sparse(16, {8: "040001000f"})
GET_DISCOVERY_HEADER = _sparse(64, {0: "024007", 24: "307b034526bd1aff000400700700004f7080ff"})
DISCOVERY_LOG = _sparse(
    3072,
    {
        0: "03",
        8: "02",
        1024: "010103040100ffff20",
        1056: b"4420",
        1280: b"nqn.2014-08.org.nvmexpress.discovery",
        1536: b"198.51.100.2",
        1792: "010101",
        2048: "010102040100ffff20",
        2080: b"4420",
        2304: b"nqn.2026-12.test:open",
        2560: b"198.51.100.2",
        2816: "010101",
    },
)
