/* Copies and acknowledges an event in one call.
 *
 * Destroying an object blocks until its events are acknowledged, and the garbage collector may
 * destroy one between any two lines of Python. Events name their object by a token, because its
 * address may have been reused by the time that Python looks.
 */
#include <errno.h>
#include <ifaddrs.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <string.h>

struct rp_device_event {
	int type, port;
	uint32_t qp_number;
	uintptr_t token;
};

struct rp_cm_event {
	bool is_new; /* until Python has made its own event of it */
	int type, status;
	uintptr_t token, listener_token;
	struct rdma_cm_id *id; /* of a connect request only, which hands over a new id */
	struct rdma_conn_param connection;
	struct ibv_ah_attr path;
	uint32_t qp_number, qkey;
	unsigned private_data_length;
	char private_data[UINT8_MAX];
};

static uintptr_t rp_new_token(void)
{
	static atomic_uintptr_t last;

	return ++last;
}

static int rp_get_device_event(struct ibv_context *context, struct rp_device_event *copy)
{
	struct ibv_async_event event;

	if (ibv_get_async_event(context, &event))
		return errno ?: EIO;
	*copy = (struct rp_device_event){.type = event.event_type};
	switch (event.event_type) {
	case IBV_EVENT_CQ_ERR:
		copy->token = (uintptr_t)event.element.cq->cq_context;
		break;
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_COMM_EST:
	case IBV_EVENT_SQ_DRAINED:
	case IBV_EVENT_PATH_MIG:
	case IBV_EVENT_PATH_MIG_ERR:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		copy->token = (uintptr_t)event.element.qp->qp_context;
		copy->qp_number = event.element.qp->qp_num;
		break;
	case IBV_EVENT_SRQ_ERR:
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		copy->token = (uintptr_t)event.element.srq->srq_context;
		break;
	case IBV_EVENT_PORT_ACTIVE:
	case IBV_EVENT_PORT_ERR:
	case IBV_EVENT_LID_CHANGE:
	case IBV_EVENT_PKEY_CHANGE:
	case IBV_EVENT_SM_CHANGE:
	case IBV_EVENT_CLIENT_REREGISTER:
	case IBV_EVENT_GID_CHANGE:
		copy->port = event.element.port_num;
		break;
	default:
		break;
	}
	ibv_ack_async_event(&event);
	return 0;
}

static int rp_get_cm_event(struct rdma_event_channel *channel, struct rp_cm_event *copy)
{
	struct rdma_cm_event *event;

	if (rdma_get_cm_event(channel, &event))
		return errno ?: EIO;
	*copy = (struct rp_cm_event){.is_new = true, .type = event->event, .status = event->status};
	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
		copy->listener_token = (uintptr_t)event->listen_id->context;
		copy->id = event->id;
		event->id->context = (void *)rp_new_token();
	}
	copy->token = (uintptr_t)event->id->context;

	if (event->id->qp_type == IBV_QPT_UD) {
		copy->path = event->param.ud.ah_attr;
		copy->qp_number = event->param.ud.qp_num;
		copy->qkey = event->param.ud.qkey;
	} else {
		copy->connection = event->param.conn;
		copy->qp_number = event->param.conn.qp_num;
	}
	/* Both kinds of parameter begin alike. For multicast the pointer is a context, not data. */
	if (event->param.conn.private_data && event->event != RDMA_CM_EVENT_MULTICAST_JOIN &&
	    event->event != RDMA_CM_EVENT_MULTICAST_ERROR) {
		copy->private_data_length = event->param.conn.private_data_len;
		memcpy(copy->private_data, event->param.conn.private_data, copy->private_data_length);
	}
	rdma_ack_cm_event(event);
	return 0;
}

/* These two return the id, so that a handle can take it in the same step. */

static struct rdma_cm_id *rp_create_cm_id(struct rdma_event_channel *channel, uintptr_t token,
					  int space)
{
	struct rdma_cm_id *id;

	return rdma_create_id(channel, &id, (void *)token, space) ? NULL : id;
}

static struct rdma_cm_id *rp_take_cm_id(struct rp_cm_event *copy)
{
	struct rdma_cm_id *id = copy->id;

	copy->id = NULL;
	return id;
}
