"""An RC peer in pyverbs, for the system's Python: DEVICE PORT GID_INDEX ENDPOINT REMOTE_BUFFER.

It reads the packed formats by their documented layout. It prints its QP number and waits for a
message, writes that reversed into the remote buffer, and then sends "done".
"""

import ipaddress
import struct
import sys

from pyverbs import addr, cq, device, enums, mr, pd, qp, wr

name, port, gid_index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
number, psn, lid, mtu, gid = struct.unpack(">4xII4xHH4x16s", bytes.fromhex(sys.argv[4]))
rkey, address, _ = struct.unpack(">4xIQQ", bytes.fromhex(sys.argv[5]))

context = device.Context(name=name)
domain, done = pd.PD(context), cq.CQ(context, 8)
region = mr.MR(domain, 64, enums.IBV_ACCESS_LOCAL_WRITE)
wanted = qp.QPInitAttr(qp_type=enums.IBV_QPT_RC, scq=done, rcq=done, cap=qp.QPCap(max_send_wr=4))
pair = qp.QP(domain, wanted)

attributes = qp.QPAttr(port_num=port, path_mtu=mtu.bit_length() - 8)
peer_gid = addr.GID(ipaddress.IPv6Address(gid).packed.hex(":", 2))
route = addr.GlobalRoute(dgid=peer_gid, sgid_index=gid_index)
attributes.ah_attr = addr.AHAttr(port_num=port, is_global=1, gr=route, dlid=lid)
attributes.dest_qp_num, attributes.rq_psn, attributes.sq_psn = number, psn, 0
attributes.timeout, attributes.retry_cnt, attributes.rnr_retry = 18, 7, 7
pair.to_rts(attributes)


def completion():
    while not (found := done.poll(1)[1]):
        pass
    assert found[0].status == 0, found[0].status
    return found[0]


def post(opcode, data):
    region.write(data, len(data))
    entries = [wr.SGE(region.buf, len(data), region.lkey)]
    request = wr.SendWR(opcode=opcode, num_sge=1, sg=entries)
    request.set_wr_rdma(rkey, address)
    pair.post_send(request)
    completion()


pair.post_recv(wr.RecvWR(num_sge=1, sg=[wr.SGE(region.buf, 64, region.lkey)]))
print(pair.qp_num, flush=True)
post(enums.IBV_WR_RDMA_WRITE, region.read(completion().byte_len, 0)[::-1])
post(enums.IBV_WR_SEND, b"done")
