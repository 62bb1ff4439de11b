/* The base classes of Handle, Work, WorkQueue and Tracker, with the two steps that every operation
 * takes: posting and collecting.
 *
 * These use Python's stable ABI rather than cffi, and keep the GIL. Neither step blocks, the
 * bookkeeping costs a third of what it does in bytecode, and no thread or signal handler can run
 * between the device taking a request and the request holding its buffers.
 */
#include <Python.h>
#include <structmember.h>

#include "datapath.h"

/* Whether `poll` reports a piece of work. As in verbs/tracker.py. */
enum { CLAIMED, IF_FAILED, ALWAYS };

typedef struct {
	PyObject_HEAD
	Py_ssize_t users;
	char closed, inherited;
	PyObject *name, *pointer, *destroy, *parents, *rank, *signal, *children;
} Hold;

#define HOLD_REFERENCES(apply, hold) \
	apply(hold->name); apply(hold->pointer); apply(hold->destroy); apply(hold->parents); \
	apply(hold->rank); apply(hold->signal); apply(hold->children)

typedef struct {
	PyObject_HEAD
	struct rp_cq cq;
	PyObject *sleepers, *unclaimed, *eventful, *dropped;
} Tracker;

typedef struct {
	PyObject_HEAD
	struct rp_queue queue;
	Tracker *tracker;
} Queue;

typedef struct {
	PyObject_HEAD
	PyObject *status, *length, *opcode, *buffer, *context, *details, *remote, *on_finish;
	PyObject *hold; /* a Hold, or a tuple of them */
	Queue *queue;
	unsigned long long batch; /* the address of a struct rp_batch */
	int report;
	bool in_flight;
} Work;

#define WORK_REFERENCES(apply, work) \
	apply(work->status); apply(work->length); apply(work->opcode); apply(work->buffer); \
	apply(work->context); apply(work->details); apply(work->remote); apply(work->on_finish); \
	apply(work->hold); apply(work->queue)

static PyTypeObject *hold_type, *tracker_type, *queue_type;
static PyTypeObject *work_class; /* the Python subclass */
static PyObject *statuses; /* a tuple of CompletionStatus, by number */
static PyObject *success, *zero;

static inline void replace(PyObject **member, PyObject *owned)
{
	PyObject *old = *member;

	*member = owned;
	Py_XDECREF(old);
}

static inline PyObject *ref(void *object)
{
	Py_INCREF((PyObject *)object);
	return object;
}

/* Counts users in or out. Returns whether any of the handles is closed. */
static inline bool count_users(PyObject *hold, int change)
{
	bool closed = false;

	if (!PyTuple_CheckExact(hold)) {
		((Hold *)hold)->users += change;
		return ((Hold *)hold)->closed;
	}
	for (Py_ssize_t i = PyTuple_Size(hold); i--;)
		closed |= count_users(PyTuple_GetItem(hold, i), change);
	return closed;
}

/* `with handle`. Python would let Ctrl-C in at the start of `__exit__`, with the user still counted. */
static PyObject *hold_enter(Hold *hold, PyObject *unused)
{
	if (hold->closed)
		return PyObject_CallMethod((PyObject *)hold, "check_open", NULL);
	hold->users++;
	return ref(hold->pointer ? hold->pointer : Py_None);
}

static PyObject *hold_exit(Hold *hold, PyObject *const *arguments, Py_ssize_t count)
{
	hold->users--;
	return hold->closed ? PyObject_CallMethod((PyObject *)hold, "settle", NULL) : ref(Py_None);
}

/* Collecting */

/* Runs no Python code, so work finishes in order whichever threads are collecting. */
static inline int conclude(Tracker *tracker, const struct rp_slot *slot, PyObject *report)
{
	Work *work = slot->work;
	PyObject *status = success, *length;
	bool eventful = count_users(work->hold, -1) || work->on_finish, failed = false;
	int error = 0;

	if (slot->outcome == RP_SEE_DETAILS) {
		const struct rp_details *details = &slot->details;
		bool known = details->status < PyTuple_Size(statuses);

		failed = details->status;
		eventful |= failed || details->flags & IBV_WC_WITH_INV;
		status = PyTuple_GetItem(statuses, known ? details->status : IBV_WC_GENERAL_ERR);
		length = PyLong_FromUnsignedLong(details->length);
		replace(&work->details, PyBytes_FromStringAndSize((char *)details, sizeof *details));
		error = !work->details;
	} else {
		length = PyLong_FromLongLong(slot->outcome);
	}
	replace(&work->length, length);
	replace(&work->status, ref(status));
	work->in_flight = false;

	if (work->report == ALWAYS || (work->report == IF_FAILED && failed))
		error |= report ? PyList_Append(report, (PyObject *)work)
				: PyDict_SetItem(tracker->unclaimed, (PyObject *)work, Py_None);
	if (eventful)
		error |= PyList_Append(tracker->eventful, (PyObject *)work);
	else if (Py_REFCNT((PyObject *)work) == 1) /* freeing it may run a finalizer */
		error |= PyList_Append(tracker->dropped, (PyObject *)work);
	Py_DECREF((PyObject *)work);
	return error || !length;
}

static inline int collect(Tracker *tracker, PyObject *report)
{
	struct rp_cq *cq = &tracker->cq;
	struct rp_slot *next = rp_take_finished(cq);
	int error = 0;

	if (!next)
		return 0;
	for (struct rp_slot *slot; (slot = next);) {
		next = slot->next;
		error |= conclude(tracker, slot, report);
		rp_free_slot(cq, slot);
	}
	cq->backlogged = PyDict_Size(tracker->unclaimed) >= RP_MAX_UNCLAIMED;
	if (error)
		return -1;
	if (PyList_Size(tracker->dropped) && PyList_SetSlice(tracker->dropped, 0, PY_SSIZE_T_MAX, NULL))
		return -1;
	if (!PyList_Size(tracker->eventful) && !PyList_Size(tracker->sleepers))
		return 0;
	PyObject *result = PyObject_CallMethod((PyObject *)tracker, "_follow_up", NULL);
	Py_XDECREF(result);
	return result ? 0 : -1;
}

static PyObject *tracker_collect(Tracker *tracker, PyObject *unused)
{
	return collect(tracker, NULL) ? NULL : ref(Py_None);
}

static PyObject *tracker_poll(Tracker *tracker, PyObject *unused)
{
	PyObject *report = PyList_New(0), *work;
	Py_ssize_t position = 0;
	int error = !report;

	while (!error && PyDict_Next(tracker->unclaimed, &position, &work, NULL))
		error = PyList_Append(report, work);
	if (!error && position) {
		PyDict_Clear(tracker->unclaimed);
		tracker->cq.backlogged = false;
	}
	if (error || collect(tracker, report))
		Py_CLEAR(report);
	return report;
}

static inline int forget_unclaimed(Work *work)
{
	PyObject *unclaimed = work->queue->tracker->unclaimed;

	if (!PyDict_Size(unclaimed) || !PyDict_Contains(unclaimed, (PyObject *)work))
		return 0;
	work->queue->tracker->cq.backlogged = false;
	return PyDict_DelItem(unclaimed, (PyObject *)work);
}

static inline bool was_set_up(Work *work)
{
	if (!work->queue)
		PyErr_SetString(PyExc_TypeError, "work comes from a queue pair's methods");
	return work->queue;
}

/* Keeps finished work from `poll`. Returns whether the work has succeeded. */
static PyObject *work_claim(Work *work, PyObject *unused)
{
	int error, report = work->report;

	if (!was_set_up(work))
		return NULL;
	if (work->in_flight) {
		work->report = CLAIMED;
		error = collect(work->queue->tracker, NULL);
		work->report = report;
		if (!error && !work->in_flight)
			error = forget_unclaimed(work);
	} else {
		error = forget_unclaimed(work);
	}
	return error ? NULL : ref(work->status == success ? Py_True : Py_False);
}

/* Posting */

static inline void launch(Work *work)
{
	Py_INCREF((PyObject *)work); /* for its slot */
	count_users(work->hold, 1);
	work->in_flight = true;
}

/* Work for a failed QP has finished in software, which raises no event. */
static PyObject *announce(Work *work)
{
	PyObject *result = PyObject_CallMethod((PyObject *)work->queue->tracker, "notify", NULL);

	Py_XDECREF(result);
	if (!result)
		Py_CLEAR(work);
	return (PyObject *)work;
}

static PyObject *refuse(Work *work, int refusal)
{
	return PyObject_CallMethod((PyObject *)work->queue, "_refuse", "iO", refusal, work);
}

/* post(opcode, buffer, remote, hold, request, report, context, on_finish=None) */
static PyObject *queue_post(Queue *queue, PyObject *const *arguments, Py_ssize_t count)
{
	if (count < 7)
		return PyErr_Format(PyExc_TypeError, "post takes 7 or 8 arguments");
	const struct rp_request *request = (void *)PyBytes_AsString(arguments[4]);
	Work *work = request ? (Work *)PyType_GenericAlloc(work_class, 0) : NULL;
	if (!work)
		return NULL;
	work->opcode = ref(arguments[0]);
	work->buffer = ref(arguments[1]);
	work->remote = ref(arguments[2]);
	work->hold = ref(arguments[3]);
	work->report = PyLong_AsLong(arguments[5]);
	work->context = ref(arguments[6]);
	work->on_finish = count > 7 && arguments[7] != Py_None ? ref(arguments[7]) : NULL;
	work->status = ref(Py_None);
	work->length = ref(zero);
	work->queue = (Queue *)ref(queue);

	int refusal = count_users(work->hold, 0) ? RP_CLOSED
		      : queue->queue.is_send     ? rp_post_send(&queue->queue, work, request)
						 : rp_post_recv(&queue->queue, work, request);
	if (!refusal) {
		launch(work);
		return queue->queue.failed ? announce(work) : (PyObject *)work;
	}
	PyObject *result = refuse(work, refusal);
	Py_DECREF((PyObject *)work);
	return result;
}

static PyObject *work_post_batch(Work *work, PyObject *unused)
{
	if (!was_set_up(work) || (work->in_flight && collect(work->queue->tracker, NULL)))
		return NULL;
	int refusal = work->in_flight               ? RP_IN_FLIGHT
		      : count_users(work->hold, 0) ? RP_CLOSED
						   : rp_post_batch((void *)(uintptr_t)work->batch, work);
	if (refusal)
		return refuse(work, refusal);
	launch(work);
	work->report = ALWAYS;
	replace(&work->status, ref(Py_None));
	replace(&work->details, NULL);
	if (forget_unclaimed(work))
		return NULL;
	return work->queue->queue.failed ? announce((Work *)ref(work)) : ref(work);
}

/* The types */

static PyObject *tracker_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
	Tracker *tracker = (Tracker *)PyType_GenericAlloc(type, 0);

	if (tracker && !((tracker->sleepers = PyList_New(0)) && (tracker->unclaimed = PyDict_New()) &&
			 (tracker->eventful = PyList_New(0)) && (tracker->dropped = PyList_New(0))))
		Py_CLEAR(tracker);
	return (PyObject *)tracker;
}

static PyObject *queue_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
	PyObject *tracker = PyTuple_GetItem(arguments, 0);

	if (!tracker || !PyObject_TypeCheck(tracker, tracker_type))
		return PyErr_Format(PyExc_TypeError, "a queue's first argument is its tracker");
	Queue *queue = (Queue *)PyType_GenericAlloc(type, 0);
	if (queue) {
		queue->tracker = (Tracker *)ref(tracker);
		queue->queue.cq = &queue->tracker->cq;
	}
	return (PyObject *)queue;
}

static int tracker_traverse(Tracker *tracker, visitproc visit, void *arg)
{
	for (uint32_t i = 0; i < tracker->cq.slots_used; i++)
		Py_VISIT(tracker->cq.slots[i].work);
	Py_VISIT(tracker->sleepers);
	Py_VISIT(tracker->unclaimed);
	Py_VISIT(tracker->eventful);
	Py_VISIT(tracker->dropped);
	Py_VISIT(Py_TYPE((PyObject *)tracker));
	return 0;
}

static int queue_traverse(Queue *queue, visitproc visit, void *arg)
{
	Py_VISIT(queue->tracker);
	Py_VISIT(Py_TYPE((PyObject *)queue));
	return 0;
}

static inline void free_object(void *object)
{
	PyObject *type = (PyObject *)Py_TYPE((PyObject *)object);

	PyObject_GC_Del(object);
	Py_DECREF(type);
}

static void tracker_dealloc(Tracker *tracker)
{
	PyObject_GC_UnTrack(tracker);
	for (uint32_t i = 0; i < tracker->cq.slots_used; i++) /* only after a fork are there any */
		Py_CLEAR(tracker->cq.slots[i].work);
	free(tracker->cq.slots);
	Py_CLEAR(tracker->sleepers);
	Py_CLEAR(tracker->unclaimed);
	Py_CLEAR(tracker->eventful);
	Py_CLEAR(tracker->dropped);
	free_object(tracker);
}

static void queue_dealloc(Queue *queue)
{
	PyObject_GC_UnTrack(queue);
	Py_CLEAR(queue->tracker);
	free_object(queue);
}

#define TRAVERSE(name, Type, REFERENCES) \
	static int name##_traverse(Type *self, visitproc visit, void *arg) \
	{ \
		REFERENCES(Py_VISIT, self); \
		Py_VISIT(Py_TYPE((PyObject *)self)); \
		return 0; \
	}

#define DEALLOC(name, Type, REFERENCES) \
	static int name##_clear(Type *self) \
	{ \
		REFERENCES(Py_CLEAR, self); \
		return 0; \
	} \
	static void name##_dealloc(Type *self) \
	{ \
		PyObject_GC_UnTrack(self); \
		name##_clear(self); \
		free_object(self); \
	}

TRAVERSE(hold, Hold, HOLD_REFERENCES)
TRAVERSE(work, Work, WORK_REFERENCES)
DEALLOC(hold, Hold, HOLD_REFERENCES)
DEALLOC(work, Work, WORK_REFERENCES)

static PyObject *tracker_address(Tracker *tracker, PyObject *unused)
{
	return PyLong_FromVoidPtr(&tracker->cq);
}

static PyObject *queue_address(Queue *queue, PyObject *unused)
{
	return PyLong_FromVoidPtr(&queue->queue);
}

static PyObject *configure(PyObject *unused, PyObject *arguments)
{
	if (!PyArg_ParseTuple(arguments, "O!O!", &PyType_Type, &work_class, &PyTuple_Type, &statuses))
		return NULL;
	Py_INCREF(arguments); /* for good */
	success = PyTuple_GetItem(statuses, IBV_WC_SUCCESS);
	zero = PyLong_FromLong(0);
	return success ? ref(Py_None) : NULL;
}

#define MEMBER(type, name, member, kind, flags) {name, kind, offsetof(type, member), flags}
#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags}
#define SPEC(type, flags, ...) \
	{"rdmapy._native." #type "Base", sizeof(type), 0, \
	 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | flags, (PyType_Slot[]){__VA_ARGS__, {0}}}

static PyType_Spec hold_spec = SPEC(Hold, Py_TPFLAGS_HAVE_GC,
	{Py_tp_traverse, hold_traverse},
	{Py_tp_clear, hold_clear},
	{Py_tp_dealloc, hold_dealloc},
	{Py_tp_methods, (PyMethodDef[]){
		METHOD("__enter__", hold_enter, METH_NOARGS),
		METHOD("__exit__", hold_exit, METH_FASTCALL),
		{0}}},
	{Py_tp_members, (PyMemberDef[]){
		MEMBER(Hold, "users", users, T_PYSSIZET, 0),
		MEMBER(Hold, "closed", closed, T_BOOL, 0),
		MEMBER(Hold, "inherited", inherited, T_BOOL, 0),
		MEMBER(Hold, "name", name, T_OBJECT_EX, 0),
		MEMBER(Hold, "pointer", pointer, T_OBJECT_EX, 0),
		MEMBER(Hold, "destroy", destroy, T_OBJECT_EX, 0),
		MEMBER(Hold, "parents", parents, T_OBJECT_EX, 0),
		MEMBER(Hold, "rank", rank, T_OBJECT_EX, 0),
		MEMBER(Hold, "signal", signal, T_OBJECT_EX, 0),
		MEMBER(Hold, "children", children, T_OBJECT_EX, 0),
		{0}}});

static PyType_Spec tracker_spec = SPEC(Tracker, Py_TPFLAGS_HAVE_GC,
	{Py_tp_new, tracker_new},
	{Py_tp_traverse, tracker_traverse},
	{Py_tp_dealloc, tracker_dealloc},
	{Py_tp_members, (PyMemberDef[]){
		MEMBER(Tracker, "sleepers", sleepers, T_OBJECT_EX, READONLY),
		MEMBER(Tracker, "unclaimed", unclaimed, T_OBJECT_EX, READONLY),
		MEMBER(Tracker, "_eventful", eventful, T_OBJECT_EX, READONLY),
		{0}}},
	{Py_tp_methods, (PyMethodDef[]){
		METHOD("collect", tracker_collect, METH_NOARGS),
		METHOD("poll", tracker_poll, METH_NOARGS),
		METHOD("_address", tracker_address, METH_NOARGS),
		{0}}});

static PyType_Spec queue_spec = SPEC(Queue, Py_TPFLAGS_HAVE_GC,
	{Py_tp_new, queue_new},
	{Py_tp_traverse, queue_traverse},
	{Py_tp_dealloc, queue_dealloc},
	{Py_tp_members, (PyMemberDef[]){MEMBER(Queue, "tracker", tracker, T_OBJECT_EX, READONLY), {0}}},
	{Py_tp_methods, (PyMethodDef[]){
		METHOD("post", queue_post, METH_FASTCALL),
		METHOD("_address", queue_address, METH_NOARGS),
		{0}}});

static PyType_Spec work_spec = SPEC(Work, Py_TPFLAGS_HAVE_GC,
	{Py_tp_traverse, work_traverse},
	{Py_tp_clear, work_clear},
	{Py_tp_dealloc, work_dealloc},
	{Py_tp_members, (PyMemberDef[]){
		MEMBER(Work, "status", status, T_OBJECT_EX, 0),
		MEMBER(Work, "length", length, T_OBJECT_EX, 0),
		MEMBER(Work, "opcode", opcode, T_OBJECT_EX, 0),
		MEMBER(Work, "buffer", buffer, T_OBJECT_EX, 0),
		MEMBER(Work, "context", context, T_OBJECT_EX, 0),
		MEMBER(Work, "_packed_details", details, T_OBJECT, READONLY),
		MEMBER(Work, "_remote", remote, T_OBJECT_EX, 0),
		MEMBER(Work, "_on_finish", on_finish, T_OBJECT, 0),
		MEMBER(Work, "_hold", hold, T_OBJECT_EX, 0),
		MEMBER(Work, "_queue", queue, T_OBJECT_EX, 0),
		MEMBER(Work, "_batch", batch, T_ULONGLONG, 0),
		MEMBER(Work, "_report", report, T_INT, 0),
		{0}}},
	{Py_tp_methods, (PyMethodDef[]){
		METHOD("_claim", work_claim, METH_NOARGS),
		METHOD("_post_batch", work_post_batch, METH_NOARGS),
		METHOD("_configure", configure, METH_VARARGS | METH_STATIC),
		{0}}});

#include "leases.c"

/* Appends the types to the list at `address`. cffi has released the GIL for this call. */
static void rp_make_types(uintptr_t address)
{
	static PyTypeObject *work_type, *buffer_type, *shelf_type;
	PyTypeObject **types[] = {&hold_type,   &tracker_type, &queue_type, &work_type,
				  &buffer_type, &shelf_type,   &entry_type};
	PyType_Spec *specs[] = {&hold_spec,   &tracker_spec, &queue_spec, &work_spec,
				&buffer_spec, &shelf_spec,   &entry_spec};
	PyGILState_STATE gil = PyGILState_Ensure();

	for (size_t i = 0; i < sizeof specs / sizeof *specs; i++) {
		*types[i] = (PyTypeObject *)PyType_FromSpec(specs[i]);
		if (!*types[i] || PyList_Append((PyObject *)address, (PyObject *)*types[i])) {
			PyErr_WriteUnraisable(NULL);
			break;
		}
	}
	PyGILState_Release(gil);
}
