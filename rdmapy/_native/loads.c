/* Keeps a command table full, with the reads and writes that Python has planned. */

typedef struct Load {
	PyObject_HEAD
	Table *table;
	Buffer *memory;
	char read[COMMAND_SIZE], write[COMMAND_SIZE]; /* the commands to fill in */
	PyObject *before, *after; /* a verifier's */
	PyObject *slots;          /* a tuple of commands, each with its own part of the memory */
	PyObject *lbas, *kinds;   /* bytes: the plan, of which `planned` commands are left */
	PyObject *latencies;      /* how often each was seen, cut to `significant_bits` */
	const char *lbas_end, *kinds_end;
	Sent *failure;
	Sent *prepared; /* it is next, as soon as there is room */
	Sent *free, *finished, **last_finished;
	Py_ssize_t planned;
	long long reads, writes, completed, failed, lost, last_answer;
	long long total_latency, least_latency, most_latency;
	int in_flight, significant_bits, write_kind;
	char stopped;
} Load;

#define LOAD_REFERENCES(apply, load) \
	apply(load->table); apply(load->memory); \
	apply(load->before); apply(load->after); apply(load->slots); apply(load->lbas); \
	apply(load->kinds); apply(load->latencies); apply(load->failure)

/* In any thread, so the load's own does the rest. An outstanding command keeps the load alive. */
static void finish_for_load(Load *load, Sent *sent, bool succeeded)
{
	sent->trace.done = true;
	sent->trace.succeeded = succeeded;
	sent->next = NULL;
	sent->load = NULL;
	*load->last_finished = sent;
	load->last_finished = &sent->next;
	Py_DECREF((PyObject *)sent); /* `slots` has it */
	Py_DECREF((PyObject *)load);
}

static void count_latency(struct error *first, Load *load, long long latency, long count)
{
	int excess = 64 - __builtin_clzll(latency | 1) - load->significant_bits;
	PyObject *key = PyLong_FromLongLong(excess > 0 ? latency >> excess << excess : latency);
	PyObject *before = key ? PyDict_GetItem(load->latencies, key) : NULL;
	PyObject *now = key ? PyLong_FromLong(count + (before ? PyLong_AsLong(before) : 0)) : NULL;

	if (!now || PyDict_SetItem(load->latencies, key, now))
		note(first);
	Py_XDECREF(now);
	Py_XDECREF(key);
	load->total_latency += latency * count;
	if (latency < load->least_latency)
		load->least_latency = latency;
	if (latency > load->most_latency)
		load->most_latency = latency;
}

static inline void account(struct error *first, Load *load)
{
	long long latency = 0;
	long alike = 0; /* commands that leave and come back together are counted together */

	while (load->finished && !first->type) {
		Sent *sent = load->finished;
		struct trace *trace = &sent->trace;

		if (!(load->finished = sent->next))
			load->last_finished = &load->finished;
		load->in_flight--;
		if (!trace->answered) {
			load->lost++;
			continue;
		}
		if (alike && trace->ended - trace->started != latency)
			count_latency(first, load, latency, alike), alike = 0;
		latency = trace->ended - trace->started;
		alike++;
		load->last_answer = trace->ended;
		++*(trace->succeeded ? &load->completed : &load->failed);
		if (!trace->succeeded && !load->failure && !(load->failure = copy_of(trace)))
			note(first);
		load->stopped |= !trace->succeeded;
		if (load->after) {
			PyObject *go_on = PyObject_CallFunction(load->after, "Ii", sent->slot, trace->succeeded);

			load->stopped |= go_on != Py_True;
			if (!go_on)
				note(first);
			Py_XDECREF(go_on);
		}
		sent->next = load->free;
		load->free = sent;
	}
	if (alike)
		count_latency(first, load, latency, alike);
}

/* Fills in the first free command from the plan. */
static inline void prepare_next(struct error *first, Load *load)
{
	bool writes = load->kinds_end[-load->planned] == load->write_kind;
	Sent *sent = load->free;
	uint64_t lba;

	memcpy(&lba, load->lbas_end - load->planned * sizeof lba, sizeof lba);
	if (load->before) {
		PyObject *chosen = PyObject_CallFunction(load->before, "IKi", sent->slot,
							 (unsigned long long)lba, writes);

		if (!chosen)
			return note(first);
		lba = PyLong_AsUnsignedLongLongMask(chosen);
		Py_DECREF(chosen);
	}
	memcpy(sent->trace.command, writes ? load->write : load->read, COMMAND_SIZE);
	put_field(sent->trace.command, &load->table->layout.first_block, lba);
	describe_memory(load->table, sent);
	sent->how = writes ? 0 : INBOUND;
	load->free = sent->next;
	load->prepared = sent;
}

static inline void refill(struct error *first, Load *load)
{
	Table *table = load->table;
	SendRing *ring = table->sends;
	int64_t now = 0;

	while ((load->prepared || load->free) && load->planned && !load->stopped && !first->type &&
	       takes_more(table, RESERVED)) {
		if (!load->prepared)
			prepare_next(first, load);
		Sent *sent = load->prepared;
		if (!make_room(first, ring, ring->queue, COMMAND_SIZE) || !takes_more(table, RESERVED) ||
		    stage_command(table, sent, COMMAND_SIZE))
			break;
		load->prepared = NULL;
		sent->trace.done = sent->trace.answered = false;
		sent->trace.started = now = now ?: (int64_t)now_ns();
		sent->load = ref(load);
		record(table, sent);
		load->planned--;
		load->in_flight++;
		++*(sent->how & INBOUND ? &load->reads : &load->writes);
		if (load->before) /* which takes long enough to leave the target idle */
			flush(first, ring), now = 0;
	}
	flush(first, ring);
}

static PyObject *load_advance(Load *load, PyObject *unused)
{
	struct error first = {0};

	do {
		reap(&first, load->table);
		account(&first, load);
		refill(&first, load); /* which may have collected answers, to make room */
	} while (!first.type && !load->table->violated && next_message(load->table->receives));
	return none_unless(&first);
}

/* plan(lbas, kinds) */
static PyObject *load_plan(Load *load, PyObject *arguments)
{
	PyObject *lbas, *kinds;

	if (!PyArg_ParseTuple(arguments, "SS", &lbas, &kinds))
		return NULL;
	if (Py_SIZE(lbas) != Py_SIZE(kinds) * (Py_ssize_t)sizeof(uint64_t))
		return PyErr_Format(PyExc_ValueError, "each command needs a place and a kind");
	replace(&load->lbas, ref(lbas));
	replace(&load->kinds, ref(kinds));
	load->planned = Py_SIZE(kinds);
	load->lbas_end = PyBytes_AsString(lbas) + Py_SIZE(lbas);
	load->kinds_end = PyBytes_AsString(kinds) + Py_SIZE(kinds);
	return ref(Py_None);
}

/* Load(table, memory, depth, read, write, write_kind, significant_bits, before, after) */
static PyObject *load_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
	PyObject *table, *memory, *read, *write, *before, *after;
	int depth, write_kind, bits;

	if (!PyArg_ParseTuple(arguments, "O!O!iSSiiOO", table_type, &table, buffer_class, &memory,
			      &depth, &read, &write, &write_kind, &bits, &before, &after))
		return NULL;
	if (depth < 1 || Py_SIZE(read) != COMMAND_SIZE || Py_SIZE(write) != COMMAND_SIZE)
		return PyErr_Format(PyExc_ValueError, "a load needs a depth and whole commands");
	Load *load = (Load *)PyType_GenericAlloc(type, 0);
	if (!load)
		return NULL;
	load->table = ref(table);
	load->memory = ref(memory);
	memcpy(load->read, PyBytes_AsString(read), COMMAND_SIZE);
	memcpy(load->write, PyBytes_AsString(write), COMMAND_SIZE);
	load->before = before == Py_None ? NULL : ref(before);
	load->after = after == Py_None ? NULL : ref(after);
	load->write_kind = write_kind;
	load->significant_bits = bits;
	load->least_latency = LLONG_MAX;
	load->last_finished = &load->finished;
	bool whole = (load->latencies = PyDict_New()) && (load->slots = PyTuple_New(depth));
	for (int slot = depth; whole && slot--;) {
		Sent *sent = (Sent *)PyType_GenericAlloc(sent_type, 0);

		if (!(whole = sent))
			break;
		sent->slot = slot;
		sent->memory = load->memory->memory;
		sent->memory.length /= depth;
		sent->memory.address += slot * sent->memory.length;
		sent->next = load->free;
		load->free = sent;
		PyTuple_SetItem(load->slots, slot, (PyObject *)sent);
	}
	if (!whole)
		Py_CLEAR(load);
	return (PyObject *)load;
}

TRAVERSE(load, Load, LOAD_REFERENCES)
DEALLOC(load, Load, LOAD_REFERENCES, )

#define FIGURE(name) MEMBER(Load, #name, name, T_LONGLONG, READONLY)

static PyType_Spec load_spec = SPEC(Load, Py_TPFLAGS_HAVE_GC,
	{Py_tp_new, load_new},
	{Py_tp_traverse, load_traverse},
	{Py_tp_dealloc, load_dealloc},
	{Py_tp_members, (PyMemberDef[]){
		FIGURE(reads), FIGURE(writes), FIGURE(completed), FIGURE(failed), FIGURE(lost),
		FIGURE(last_answer), FIGURE(total_latency), FIGURE(least_latency), FIGURE(most_latency),
		MEMBER(Load, "latencies", latencies, T_OBJECT, READONLY),
		MEMBER(Load, "slots", slots, T_OBJECT, READONLY),
		MEMBER(Load, "failure", failure, T_OBJECT, READONLY),
		MEMBER(Load, "planned", planned, T_PYSSIZET, READONLY),
		MEMBER(Load, "in_flight", in_flight, T_INT, READONLY),
		MEMBER(Load, "stopped", stopped, T_BOOL, 0),
		{0}}},
	{Py_tp_methods, (PyMethodDef[]){
		METHOD("plan", load_plan, METH_VARARGS),
		METHOD("advance", load_advance, METH_NOARGS),
		{0}}});
