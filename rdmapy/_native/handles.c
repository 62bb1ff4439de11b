/* The base class of Handle. Making a native object and recording it are one step, and so are
 * destroying it and forgetting it. verbs/handle.py explains the lifetimes. */

enum { RANK_WINDOW, RANK_QUEUE_PAIR, RANK_SHARED_QUEUE, RANK_MEMORY, RANK_COMPLETION_QUEUE,
       RANK_DOMAIN };

typedef struct {
	PyObject_HEAD
	Py_ssize_t users;
	int rank;
	char closed, inherited, quiet;
	char gone;  /* destroyed, and no longer anybody's child */
	char stuck; /* the kernel refused to destroy the native object */
	PyObject *name, *pointer, *destructor, *destroy, *parents, *signal, *children;
	PyObject *kept; /* the region of a buffer that was dropped, until the device has let go of it */
} Hold;

#define HOLD_REFERENCES(apply, hold) \
	apply(hold->name); apply(hold->pointer); apply(hold->destructor); apply(hold->destroy); \
	apply(hold->parents); apply(hold->signal); apply(hold->children); apply(hold->kept)

struct Entry;
static int end_lease(struct Entry *entry);
static void destroy(struct error *first, Hold *hold);

static inline bool is_lease(Hold *hold)
{
	return hold->destroy && Py_TYPE(hold->destroy) == entry_type;
}

static PyObject *raise_closed(Hold *hold)
{
	return PyObject_CallMethod((PyObject *)hold, "check_open", NULL);
}

/* Destroys the object if it is closed and nothing needs it any more. */
static inline void settle(struct error *first, Hold *hold)
{
	if (hold->closed && !hold->users && !hold->gone && !hold->inherited && hold->children &&
	    !PyDict_Size(hold->children))
		destroy(first, hold);
}

static void free_native(struct error *first, Hold *hold)
{
	PyObject *destructor = hold->destructor;

	if (!destructor)
		return;
	hold->destructor = NULL;
	PyObject *result = PyObject_CallFunctionObjArgs(destructor, hold->pointer, NULL);
	hold->stuck = !result || PyObject_IsTrue(result);
	if (!result)
		note(first);
	else if (hold->stuck)
		insist(first, hold, "_not_destroyed", result);
	Py_XDECREF(result);
	Py_DECREF(destructor);
}

static void destroy(struct error *first, Hold *hold)
{
	PyObject *step = hold->destroy, *parents = hold->parents;
	bool finished = true;

	Py_INCREF((PyObject *)hold);
	hold->users++; /* so that nobody else begins */
	if (is_lease(hold)) {
		if (end_lease((struct Entry *)step))
			note(first);
	} else if (step && step != Py_None) {
		finished = insist(first, step, NULL, NULL); /* if not, the next `close` tries again */
	}
	if (finished)
		free_native(first, hold);
	hold->users--;
	hold->gone = finished;
	for (Py_ssize_t i = 0; finished && parents && i < Py_SIZE(parents); i++) {
		Hold *parent = (Hold *)PyTuple_GetItem(parents, i);

		if (parent->children && PyDict_DelItem(parent->children, (PyObject *)hold))
			PyErr_Clear(); /* named twice */
		settle(first, parent);
	}
	if (finished)
		Py_CLEAR(hold->destroy);
	if (finished && !hold->stuck)
		Py_CLEAR(hold->kept);
	Py_DECREF((PyObject *)hold);
}

static void close_hold(struct error *first, Hold *hold);

static void close_children(struct error *first, Hold *hold)
{
	PyObject *children = PyDict_Keys(hold->children);

	if (!children)
		return note(first);
	for (int rank = RANK_WINDOW; rank <= RANK_DOMAIN; rank++)
		for (Py_ssize_t i = 0; i < Py_SIZE(children); i++) {
			Hold *child = (Hold *)PyList_GetItem(children, i);

			if (child->rank == rank && Py_IS_TYPE((PyObject *)child, handle_class))
				close_hold(first, child);
			else if (child->rank == rank)
				insist(first, child, "close", NULL);
		}
	Py_DECREF(children);
}

static void close_hold(struct error *first, Hold *hold)
{
	hold->closed = true;
	if (hold->inherited || hold->gone || !hold->children)
		return;
	if (hold->signal && hold->signal != Py_None) {
		PyObject *signal = ref(hold->signal);

		insist(first, signal, "notify", NULL);
		Py_DECREF(signal);
	}
	if (PyDict_Size(hold->children))
		close_children(first, hold);
	settle(first, hold);
}

static int close_now(Hold *hold)
{
	struct error first = {0};

	close_hold(&first, hold);
	return raise_first(&first);
}

/* Work holds a handle, or a tuple of them. Counts it in or out, and returns whether any is closed. */
static inline bool count_users(PyObject *hold, int change)
{
	bool closed = false;

	if (!PyTuple_CheckExact(hold)) {
		((Hold *)hold)->users += change;
		return ((Hold *)hold)->closed;
	}
	for (Py_ssize_t i = Py_SIZE(hold); i--;)
		closed |= count_users(PyTuple_GetItem(hold, i), change);
	return closed;
}

static void settle_all(struct error *first, PyObject *hold)
{
	if (!PyTuple_CheckExact(hold))
		return settle(first, (Hold *)hold);
	for (Py_ssize_t i = 0; i < Py_SIZE(hold); i++)
		settle_all(first, PyTuple_GetItem(hold, i));
}

static inline void stop_using(struct error *first, Hold *hold)
{
	hold->users--;
	settle(first, hold);
}

static PyObject *hold_enter(Hold *hold, PyObject *unused)
{
	if (hold->closed)
		return raise_closed(hold);
	hold->users++;
	return ref(hold->pointer ? hold->pointer : Py_None);
}

static PyObject *hold_exit(Hold *hold, PyObject *const *arguments, Py_ssize_t count)
{
	struct error first = {0};

	stop_using(&first, hold);
	return none_unless(&first);
}

static PyObject *hold_close(Hold *hold, PyObject *unused)
{
	return close_now(hold) ? NULL : ref(Py_None);
}

static PyObject *hold_settle(Hold *hold, PyObject *unused)
{
	struct error first = {0};

	settle(&first, hold);
	return none_unless(&first);
}

/* attach(parents) */
static PyObject *hold_attach(Hold *hold, PyObject *parents)
{
	if (hold->closed)
		return raise_closed(hold);
	replace(&hold->parents, ref(parents));
	for (Py_ssize_t i = 0; i < PyTuple_Size(parents); i++) {
		Hold *parent = (Hold *)PyTuple_GetItem(parents, i);

		if (parent->closed)
			return close_now(hold) ? NULL : raise_closed(parent);
		if (PyDict_SetItem(parent->children, (PyObject *)hold, Py_None))
			return NULL;
	}
	return PyErr_Occurred() ? NULL : ref(Py_None);
}

/* try_create(constructor, arguments, destructor). Both are functions of cffi's. */
static PyObject *hold_try_create(Hold *hold, PyObject *const *arguments, Py_ssize_t count)
{
	struct error first = {0};

	if (!takes(count, 3))
		return NULL;
	if (hold->closed)
		return raise_closed(hold);
	hold->users++;
	PyObject *pointer = PyObject_CallObject(arguments[0], arguments[1]);
	if (!pointer) {
		note(&first);
	} else if (PyObject_IsTrue(pointer)) {
		replace(&hold->pointer, ref(pointer));
		replace(&hold->destructor, ref(arguments[2]));
	}
	stop_using(&first, hold);
	if (raise_first(&first) || (hold->closed && !raise_closed(hold)))
		Py_CLEAR(pointer);
	return pointer;
}

static PyObject *hold_free(Hold *hold, PyObject *unused)
{
	struct error first = {0};

	free_native(&first, hold);
	return raise_first(&first) ? NULL : PyBool_FromLong(!hold->stuck);
}

static PyObject *hold_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
	Hold *hold = (Hold *)PyType_GenericAlloc(type, 0);

	if (hold && !(hold->children = PyDict_New()))
		Py_CLEAR(hold);
	return (PyObject *)hold;
}

TRAVERSE(hold, Hold, HOLD_REFERENCES)
DEALLOC(hold, Hold, HOLD_REFERENCES, )

static PyType_Spec hold_spec = SPEC(Hold, Py_TPFLAGS_HAVE_GC,
	{Py_tp_new, hold_new},
	{Py_tp_traverse, hold_traverse},
	{Py_tp_clear, hold_clear},
	{Py_tp_dealloc, hold_dealloc},
	{Py_tp_methods, (PyMethodDef[]){
		METHOD("__enter__", hold_enter, METH_NOARGS),
		METHOD("__exit__", hold_exit, METH_FASTCALL),
		METHOD("attach", hold_attach, METH_O),
		METHOD("try_create", hold_try_create, METH_FASTCALL),
		METHOD("free", hold_free, METH_NOARGS),
		METHOD("close", hold_close, METH_NOARGS),
		METHOD("settle", hold_settle, METH_NOARGS),
		{0}}},
	{Py_tp_members, (PyMemberDef[]){
		MEMBER(Hold, "users", users, T_PYSSIZET, 0),
		MEMBER(Hold, "rank", rank, T_INT, 0),
		MEMBER(Hold, "closed", closed, T_BOOL, 0),
		MEMBER(Hold, "inherited", inherited, T_BOOL, 0),
		MEMBER(Hold, "quiet", quiet, T_BOOL, 0),
		MEMBER(Hold, "stuck", stuck, T_BOOL, 0),
		MEMBER(Hold, "name", name, T_OBJECT_EX, 0),
		MEMBER(Hold, "pointer", pointer, T_OBJECT, 0),
		MEMBER(Hold, "destroy", destroy, T_OBJECT, 0),
		MEMBER(Hold, "parents", parents, T_OBJECT_EX, READONLY),
		MEMBER(Hold, "signal", signal, T_OBJECT, 0),
		MEMBER(Hold, "children", children, T_OBJECT_EX, READONLY),
		{0}}});
