/* Posts work that rdmapy knows nothing of, to overrun a completion queue. */
#include <infiniband/verbs.h>

int post_empty_writes(struct ibv_qp *qp, int count)
{
	struct ibv_send_wr *refused, request = {
		.wr_id = UINT64_MAX,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
	};
	int error = 0;

	while (!error && count--)
		error = ibv_post_send(qp, &request, &refused);
	return error;
}
