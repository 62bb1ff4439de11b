/* The random places of a load.
 *
 * A seed has to give the places that `random.Random` gives, or one release could not verify what
 * another has written. But taking the bits from there costs as much as the rest of a command. So
 * this carries on from that generator's state, by the recurrence of MT19937.
 */

enum { TWISTER_WORDS = 624, TWISTER_LAG = 397 };

/* As `random.Random.getstate` has it. */
struct twister {
	uint32_t words[TWISTER_WORDS], next;
};

static inline uint32_t twisted(uint32_t word, uint32_t following, uint32_t lagging)
{
	uint32_t joined = (word & 0x80000000) | (following & 0x7FFFFFFF);

	return lagging ^ joined >> 1 ^ (0x9908B0DF & -(joined & 1));
}

static void twist(uint32_t *words)
{
	enum { LAST = TWISTER_WORDS - 1, WRAP = TWISTER_WORDS - TWISTER_LAG };

	for (int i = 0; i < WRAP; i++)
		words[i] = twisted(words[i], words[i + 1], words[i + TWISTER_LAG]);
	for (int i = WRAP; i < LAST; i++)
		words[i] = twisted(words[i], words[i + 1], words[i - WRAP]);
	words[LAST] = twisted(words[LAST], words[0], words[LAST - WRAP]);
}

static inline uint64_t tempered(uint32_t word)
{
	word ^= word >> 11;
	word ^= word << 7 & 0x9D2C5680;
	word ^= word << 15 & 0xEFC60000;
	return word ^ word >> 18;
}

/* The upper half of (high << 32 | low) * factor. */
static inline uint64_t scale(uint64_t high, uint64_t low, uint64_t factor)
{
	uint64_t above = factor >> 32, below = (uint32_t)factor;
	uint64_t middle = high * below + (low * below >> 32);

	return high * above + (middle >> 32) + (((uint32_t)middle + low * above) >> 32);
}

/* draw_places(state, count, first, step, places) */
static PyObject *draw_places(PyObject *unused, PyObject *arguments)
{
	unsigned long long first, step, places;
	PyObject *drawn = NULL;
	Py_buffer state;
	unsigned count;

	if (!PyArg_ParseTuple(arguments, "w*IKKK", &state, &count, &first, &step, &places))
		return NULL;
	struct twister *twister = state.buf;
	if (state.len != sizeof *twister || twister->next % 4)
		PyErr_SetString(PyExc_ValueError, "that is not the state of a new generator");
	else
		drawn = PyBytes_FromStringAndSize(NULL, count * sizeof(uint64_t));
	uint64_t *lbas = drawn ? (uint64_t *)PyBytes_AsString(drawn) : NULL;
	for (unsigned i = 0; lbas && i < count; i++, twister->next += 4) {
		if (twister->next >= TWISTER_WORDS)
			twist(twister->words), twister->next = 0;
		const uint32_t *draw = &twister->words[twister->next];
		lbas[i] = first + step * scale(tempered(draw[1]), tempered(draw[0]), places);
	}
	PyBuffer_Release(&state);
	return drawn;
}
