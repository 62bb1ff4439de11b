/* Takes the device out of a benchmark, so that what is left to count is the binding.
 *
 * Loaded with LD_PRELOAD. Every provider makes its protection domains through libibverbs, however
 * the program found that library, so that call is where a context's data path is swapped for one
 * that finishes each request at once. Queues are still made by the real device.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

#define RING 16384

/* For the benchmark: the requests seen so far, and how many completions to keep it waiting for. */
unsigned long null_requests, null_backlog;

static struct ibv_wc finished[RING];
static unsigned long added, taken;

static int finish_at_once(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
	do {
		null_requests++;
		if (request->send_flags & IBV_SEND_SIGNALED) {
			struct ibv_wc *completion = &finished[added++ % RING];

			completion->wr_id = request->wr_id;
			completion->qp_num = qp->qp_num;
			completion->opcode = IBV_WC_RDMA_WRITE;
		}
	} while ((request = request->next));
	return 0;
}

static int hand_over(struct ibv_cq *cq, int room, struct ibv_wc *completions)
{
	int count = 0;

	while (count < room && added - taken > null_backlog)
		completions[count++] = finished[taken++ % RING];
	return count;
}

int ibv_cmd_alloc_pd(struct ibv_context *context, struct ibv_pd *pd, void *command,
		     size_t command_size, void *response, size_t response_size)
{
	__typeof__(ibv_cmd_alloc_pd) *real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), __func__);

	context->ops.post_send = finish_at_once;
	context->ops.poll_cq = hand_over;
	return real(context, pd, command, command_size, response, response_size);
}
