/* Preloaded, this gives a real Soft-RoCE device the trait of an adapter that ADAPTER_TRAIT names.
 * Each is modelled on the source that is cited: rdma-core's providers, or Linux's
 * drivers/infiniband. None has been seen on hardware.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define MELLANOX 0x15b3
#define QUEUE_BYTES (1 << 20)
#define NEXT(name) ((__typeof__(name) *)dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

/* For the tests to read. */
unsigned ece_offers[2], scatter_was_off;

static bool has(const char *trait)
{
	return !strcmp(getenv("ADAPTER_TRAIT") ?: "", trait);
}

/* providers/bnxt_re/main.c has no alloc_mw, though hw/bnxt_re/ib_verbs.c advertises type 2B. */
static struct ibv_mw *refuse_window(struct ibv_pd *pd, enum ibv_mw_type type)
{
	errno = EOPNOTSUPP;
	return NULL;
}

/* providers/bnxt_re/verbs.c, before release 47. */
static __typeof__(ibv_post_send) *providers_post;
static int refuse_invalidation(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	for (*bad = first; *bad; *bad = (*bad)->next)
		if ((*bad)->opcode == IBV_WR_SEND_WITH_INV)
			return EINVAL;
	return providers_post(qp, first, bad);
}

static int (*providers_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);
static int change_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *port,
		       size_t size)
{
	int result = providers_port(context, number, port, size);

	if (has("no link layer")) /* hw/efa/efa_verbs.c */
		port->link_layer = IBV_LINK_LAYER_UNSPECIFIED;
	if (has("strict MTU"))
		port->active_mtu = IBV_MTU_1024;
	return result;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = NEXT(ibv_open_device)(device);

	if (!context)
		return NULL;
	providers_port = verbs_get_ctx(context)->query_port;
	verbs_get_ctx(context)->query_port = change_port;
	providers_post = context->ops.post_send;
	if (has("no invalidation"))
		context->ops.post_send = refuse_invalidation;
	if (has("no windows"))
		context->ops.alloc_mw = refuse_window;
	return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
	int result = NEXT(ibv_query_device)(context, attributes);

	if (has("scatter to CQE"))
		attributes->vendor_id = MELLANOX;
	return result;
}

/* hw/mlx5/cq.c pins a queue as it would a region. This only checks that there is room for that. */
struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *token,
			     struct ibv_comp_channel *channel, int vector)
{
	if (has("pinned queues")) {
		static char queue[QUEUE_BYTES];
		struct ibv_pd *pd = ibv_alloc_pd(context);
		struct ibv_mr *pinned = ibv_reg_mr(pd, queue, sizeof queue, IBV_ACCESS_LOCAL_WRITE);

		if (pinned)
			ibv_dereg_mr(pinned);
		ibv_dealloc_pd(pd);
		if (!pinned)
			return errno = ENOMEM, NULL;
	}
	return NEXT(ibv_create_cq)(context, size, token, channel, vector);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
	/* providers/mlx5/verbs.c: use_scatter_to_cqe, and mlx5_calc_sq_size, scaled down. */
	scatter_was_off = !strcmp(getenv("MLX5_SCATTER_TO_CQE") ?: "", "0");
	if (has("depth in blocks") && attributes->cap.max_send_wr > 2048)
		return errno = EINVAL, NULL;
	return NEXT(ibv_create_qp)(pd, attributes);
}

/* hw/bnxt_re/ib_verbs.c, bnxt_re_modify_qp. */
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
	if (has("strict MTU") && mask & IBV_QP_PATH_MTU && attributes->path_mtu > IBV_MTU_1024)
		return EINVAL;
	return NEXT(ibv_modify_qp)(qp, attributes, mask);
}

/* hw/efa/efa_verbs.c, efa_query_qp. */
int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask,
		 struct ibv_qp_init_attr *initial)
{
	if (has("no link layer") && mask & (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_ACCESS_FLAGS))
		return EOPNOTSUPP;
	return NEXT(ibv_query_qp)(qp, attributes, mask, initial);
}

/* providers/mlx5/verbs.c: a queue pair keeps those of its options that it is then given.
 * The first that is asked, which is the client's, starts with ece_offers[0]. */
static unsigned *options_of(struct ibv_qp *qp)
{
	static struct ibv_qp *client;

	client = client ?: qp;
	return &ece_offers[qp != client];
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	if (!has("ECE"))
		return NEXT(ibv_query_ece)(qp, ece);
	*ece = (struct ibv_ece){.vendor_id = MELLANOX, .options = *options_of(qp)};
	return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	*options_of(qp) &= ece->options;
	return 0;
}
