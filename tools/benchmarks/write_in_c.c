/* The floor for data_path.py: its writes in plain C. Runs under null_provider.c, and prints JSON. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define BATCH 64
#define ROUNDS 1000

static struct ibv_qp *qp;
static struct ibv_mr *region;
static struct ibv_sge entries[BATCH];
static struct ibv_send_wr requests[BATCH];

static void require(int fine, const char *what)
{
	if (!fine) {
		fprintf(stderr, "cannot %s\n", what);
		exit(1);
	}
}

static void build(int count, int signal_all)
{
	for (int i = 0; i < count; i++) {
		entries[i] = (struct ibv_sge){(uintptr_t)region->addr, 64, region->lkey};
		requests[i] = (struct ibv_send_wr){
			.next = i + 1 < count ? &requests[i + 1] : NULL,
			.sg_list = &entries[i],
			.num_sge = 1,
			.opcode = IBV_WR_RDMA_WRITE,
			.send_flags = signal_all || i + 1 == count ? IBV_SEND_SIGNALED : 0,
			.wr.rdma = {(uintptr_t)region->addr + 64, region->rkey},
		};
	}
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

static double cost(int count, int signal_all, int rebuild)
{
	struct ibv_wc completions[BATCH];
	struct ibv_send_wr *refused;
	int expected = signal_all ? count : 1;
	double least = 1e9;

	build(count, signal_all);
	for (int run = 0; run < 5; run++) {
		double began = now();

		for (int round = 0; round < ROUNDS; round++) {
			if (rebuild)
				build(count, signal_all);
			require(!ibv_post_send(qp, requests, &refused), "post");
			require(ibv_poll_cq(qp->send_cq, expected, completions) == expected, "poll");
			for (int i = 0; i < expected; i++)
				require(!completions[i].status, "complete");
		}
		double each = (now() - began) / ROUNDS / count;
		least = each < least ? each : least;
	}
	return least;
}

int main(void)
{
	static char memory[128];
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;

	require(context != NULL, "open a device");
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 2 * BATCH, NULL, NULL, 0);
	require(pd && cq, "create a domain and a completion queue");
	region = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE);
	qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {BATCH, 1, 1, 1},
	});
	require(region && qp, "create a region and a queue pair");
	printf("{\"new\": %.0f, \"prepared\": %.0f, \"batch\": %.0f, \"batch_all_signaled\": %.0f}\n",
	       cost(1, 1, 1), cost(1, 1, 0), cost(BATCH, 0, 0), cost(BATCH, 1, 0));
	return 0;
}
