/* A peer that knows only librdmacm: peer MODE HOST PORT [ARGUMENT]
 *
 *   refuse, refuse-ece   listen, and reject each request with the text ARGUMENT
 *   call                 connect, and print the answer's event, status and text
 *   refuse-reply         connect, and reject the reply with the text ARGUMENT
 *   give-up              connect, and leave without waiting when standard input ends
 *   stall                connect, and never confirm the reply
 *   squat                connect as queue pair number ARGUMENT, and stay
 */
#include <err.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct rdma_event_channel *channel;

static void require(int result, const char *step)
{
	if (result)
		err(2, "%s", step);
}

static struct rdma_cm_event *take_event(void)
{
	struct rdma_cm_event *event;

	require(rdma_get_cm_event(channel, &event), "get event");
	return event;
}

static void refuse_all(struct rdma_cm_id *id, struct sockaddr *address, int ece, const char *text)
{
	require(rdma_bind_addr(id, address), "bind");
	require(rdma_listen(id, 8), "listen");
	puts("listening");
	for (;;) {
		struct rdma_cm_event *event = take_event();

		if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST && ece)
			require(rdma_reject_ece(event->id, text, strlen(text)), "reject");
		else if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
			require(rdma_reject(event->id, text, strlen(text)), "reject");
		rdma_ack_cm_event(event);
	}
}

int main(int count, char **words)
{
	const char *mode = words[1], *argument = count > 4 ? words[4] : "";
	struct addrinfo *address;
	struct rdma_cm_id *id;

	setlinebuf(stdout);
	require(getaddrinfo(words[2], words[3], NULL, &address), "address");
	channel = rdma_create_event_channel();
	require(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), "create id");
	if (!strcmp(mode, "refuse") || !strcmp(mode, "refuse-ece"))
		refuse_all(id, address->ai_addr, !strcmp(mode, "refuse-ece"), argument);

	require(rdma_resolve_addr(id, NULL, address->ai_addr, 5000), "resolve address");
	rdma_ack_cm_event(take_event());
	require(rdma_resolve_route(id, 5000), "resolve route");
	rdma_ack_cm_event(take_event());
	struct rdma_conn_param request = {
		.qp_num = strcmp(mode, "squat") ? 0x800000 | getpid() : atoi(argument),
	};
	require(rdma_connect(id, &request), "connect");
	if (!strcmp(mode, "give-up")) {
		getchar();
		return rdma_destroy_id(id);
	}

	struct rdma_cm_event *answer = take_event();
	printf("%s %d %.32s\n", rdma_event_str(answer->event), answer->status,
	       answer->param.conn.private_data ?: "");
	rdma_ack_cm_event(answer);
	if (!strcmp(mode, "refuse-reply"))
		require(rdma_reject(id, argument, strlen(argument)), "reject");
	if (!strcmp(mode, "squat"))
		require(rdma_establish(id), "establish");
	if (!strcmp(mode, "squat") || !strcmp(mode, "stall"))
		pause();
	return rdma_destroy_id(id);
}
