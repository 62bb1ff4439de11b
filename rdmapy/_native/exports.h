/* What Python uses of our own C code, for cffi. datapath.h and the .c files explain each name. */

#define RP_MAX_BUFFERS ...
#define RP_MAX_BATCH ...
#define RP_MAX_UNCLAIMED ...

struct rp_cq { uint32_t capacity; uint32_t reserved; ...; };

struct rp_queue {
	struct ibv_qp *qp;
	struct ibv_srq *srq;
	struct rp_queue *fails_with;
	uint32_t depth;
	uint32_t outstanding;
	uint32_t domain;
	uint32_t opcodes;
	uint32_t max_buffers;
	uint32_t max_read_buffers;
	uint32_t max_inline;
	uint32_t max_length;
	bool is_send;
	bool is_datagram;
	bool failed;
	bool reads_lag;
	...;
};

void rp_export(uintptr_t names);

bool rp_cq_init(struct rp_cq *cq, struct ibv_cq *verbs_cq, uint32_t capacity, uint32_t spin_ns);
void rp_cq_detach(struct rp_cq *cq);
bool rp_cq_arm(struct rp_cq *cq);
void rp_cq_take_event(struct rp_cq *cq);
int rp_destroy_channel(struct ibv_comp_channel *channel);

void rp_queue_detach(struct rp_queue *queue);
void rp_queue_flush(struct rp_queue *queue);

struct rp_device_event { int type; int port; uint32_t qp_number; uintptr_t token; ...; };

struct rp_cm_event {
	bool is_new;
	int type;
	int status;
	uintptr_t token;
	uintptr_t listener_token;
	struct rdma_cm_id *id;
	struct rdma_conn_param connection;
	struct ibv_ah_attr path;
	uint32_t qp_number;
	uint32_t qkey;
	unsigned private_data_length;
	char private_data[...];
	...;
};

uintptr_t rp_new_token(void);
int rp_get_device_event(struct ibv_context *context, struct rp_device_event *copy);
int rp_get_cm_event(struct rdma_event_channel *channel, struct rp_cm_event *copy);
struct rdma_cm_id *rp_create_cm_id(struct rdma_event_channel *channel, uintptr_t token, int space);
struct rdma_cm_id *rp_take_cm_id(struct rp_cm_event *copy);
