#include "python/entries.h"

#include <string.h>

enum {
    /* Any number of this many digits fits an int64. */
    SAFE_DIGITS = 18
};

static struct {
    PyObject *id, *name, *keys, *values, *key_offset, *deleted;
} fields;
static PyObject *numpy_integer;
static PyObject *convert;

bool entries_prepare(void)
{
    PyObject *numpy = PyImport_ImportModule("numpy");
    if (!numpy)
        return false;
    numpy_integer = PyObject_GetAttrString(numpy, "integer");
    Py_DECREF(numpy);
    convert = numpy_integer ? PyImport_ImportModule("steprelay._convert") : NULL;
    if (!convert)
        return false;
    fields.id = PyUnicode_InternFromString("id");
    fields.name = PyUnicode_InternFromString("name");
    fields.keys = PyUnicode_InternFromString("keys");
    fields.values = PyUnicode_InternFromString("values");
    fields.key_offset = PyUnicode_InternFromString("key_offset");
    fields.deleted = PyUnicode_InternFromString("deleted");
    return !PyErr_Occurred();
}

/* Each read_* returns false for what is not plain, with or without an exception set. */

static bool read_decimal(PyObject *text, int64_t *number)
{
    Py_ssize_t length;
    const char *digits = PyUnicode_AsUTF8AndSize(text, &length);
    if (!digits || length == 0 || length > SAFE_DIGITS ||
        strspn(digits, "0123456789") != (size_t)length)
        return false;
    *number = strtoll(digits, NULL, 10);
    return true;
}

static bool read_integer(PyObject *entry, PyObject *field, int64_t *number)
{
    PyObject *value = PyObject_GetAttr(entry, field);
    if (!value)
        return false;
    bool plain = false;
    if (PyLong_CheckExact(value) || PyObject_TypeCheck(value, (PyTypeObject *)numpy_integer)) {
        *number = PyLong_AsLongLong(value);
        plain = !PyErr_Occurred();
    } else if (field == fields.id && PyUnicode_Check(value)) {
        plain = read_decimal(value, number);
    }
    Py_DECREF(value);
    return plain;
}

static bool is_none(PyObject *entry, PyObject *field)
{
    PyObject *value = PyObject_GetAttr(entry, field);
    Py_XDECREF(value);
    return value == Py_None;
}

static bool read_name(PyObject *entry, struct hold *hold, const char **name)
{
    hold->name = PyObject_GetAttr(entry, fields.name);
    *name = NULL;
    if (!hold->name || !PyUnicode_Check(hold->name))
        return hold->name == Py_None;
    Py_ssize_t length;
    *name = PyUnicode_AsUTF8AndSize(hold->name, &length);
    return *name && strlen(*name) == (size_t)length;
}

static bool find_type(const Py_buffer *view, enum steprelay_type *type)
{
    static const struct {
        const char *codes; /* of the struct module */
        Py_ssize_t size;
        enum steprelay_type type;
    } types[] = {
        {"f", 4, STEPRELAY_FLOAT32}, {"lq", 8, STEPRELAY_INT64},  {"il", 4, STEPRELAY_INT32},
        {"d", 8, STEPRELAY_FLOAT64}, {"e", 2, STEPRELAY_FLOAT16}, {"?", 1, STEPRELAY_BOOL},
        {"b", 1, STEPRELAY_INT8},    {"h", 2, STEPRELAY_INT16},   {"B", 1, STEPRELAY_UINT8},
        {"H", 2, STEPRELAY_UINT16},  {"IL", 4, STEPRELAY_UINT32}, {"LQ", 8, STEPRELAY_UINT64},
    };
    const char *code = view->format ? view->format : "B";
    if (code[0] == '@' || code[0] == '=' || code[0] == '<')
        code++;
    if (code[0] == '\0' || code[1] != '\0')
        return false;
    for (size_t i = 0; i < sizeof types / sizeof types[0]; i++) {
        if (view->itemsize == types[i].size && strchr(types[i].codes, code[0])) {
            *type = types[i].type;
            return true;
        }
    }
    return false;
}

static bool read_array(PyObject *entry, PyObject *field, Py_buffer *view, enum steprelay_type *type)
{
    PyObject *array = PyObject_GetAttr(entry, field);
    if (!array)
        return false;
    bool viewed =
        PyObject_CheckBuffer(array) && PyObject_GetBuffer(array, view, PyBUF_RECORDS_RO) == 0;
    Py_DECREF(array);
    return viewed && find_type(view, type);
}

static bool read_rows(PyObject *entry, struct hold *hold, struct steprelay_rows *rows)
{
    const Py_buffer *keys = &hold->keys;
    const Py_buffer *values = &hold->values;
    if (!read_integer(entry, fields.id, &rows->id) ||
        !read_integer(entry, fields.key_offset, &rows->key_offset) ||
        !is_none(entry, fields.deleted) || !read_name(entry, hold, &rows->name) ||
        !read_array(entry, fields.keys, &hold->keys, &rows->key_type) ||
        !read_array(entry, fields.values, &hold->values, &rows->value_type) || keys->ndim != 1 ||
        values->ndim != 2 || keys->shape[0] != values->shape[0])
        return false;
    rows->count = (size_t)values->shape[0];
    rows->width = (size_t)values->shape[1];
    if (rows->count == 0) /* numpy.array([]) is float64 */
        rows->key_type = STEPRELAY_INT64;
    rows->keys = keys->buf;
    rows->key_strides = keys->strides;
    rows->values = values->buf;
    rows->value_strides = values->strides;
    return true;
}

static bool read_tensor(PyObject *entry, struct hold *hold, struct steprelay_tensor *tensor)
{
    if (!read_integer(entry, fields.id, &tensor->id) || !read_name(entry, hold, &tensor->name) ||
        !read_array(entry, fields.values, &hold->values, &tensor->type))
        return false;
    tensor->dimensions = (size_t)hold->values.ndim;
    tensor->shape = (const size_t *)hold->values.shape;
    tensor->strides = hold->values.strides;
    tensor->values = hold->values.buf;
    return true;
}

static void release(struct hold *hold)
{
    PyBuffer_Release(&hold->keys);
    PyBuffer_Release(&hold->values);
    Py_CLEAR(hold->name);
}

static bool read_plain(struct entries *entries, size_t i, PyObject *entry)
{
    return entries->tables ? read_rows(entry, &entries->holds[i], &entries->tables[i])
                           : read_tensor(entry, &entries->holds[i], &entries->tensors[i]);
}

static bool read_converted(struct entries *entries, size_t i, long long step, PyObject *entry)
{
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    release(&entries->holds[i]);
    PyObject *plain = PyObject_CallMethod(convert, entries->tables ? "plain_rows" : "plain_tensor",
                                          "LO", step, entry);
    if (!plain)
        return false;
    bool read = read_plain(entries, i, plain);
    if (!read && !PyErr_Occurred())
        PyErr_Format(PyExc_SystemError, "steprelay cannot read %R after converting it", plain);
    Py_DECREF(plain);
    return read;
}

bool entries_read(struct entries *entries, bool sparse, long long step, PyObject *tuple)
{
    size_t count = (size_t)PyTuple_GET_SIZE(tuple);
    *entries = (struct entries){.holds = PyMem_Calloc(count, sizeof *entries->holds)};
    if (sparse)
        entries->tables = PyMem_Calloc(count, sizeof *entries->tables);
    else
        entries->tensors = PyMem_Calloc(count, sizeof *entries->tensors);
    if (!entries->holds || (!entries->tables && !entries->tensors)) {
        PyErr_NoMemory();
        return false;
    }
    entries->count = count;
    for (size_t i = 0; i < count; i++) {
        PyObject *entry = PyTuple_GET_ITEM(tuple, i);
        if (!read_plain(entries, i, entry) && !read_converted(entries, i, step, entry))
            return false;
    }
    return true;
}

void entries_release(struct entries *entries)
{
    for (size_t i = 0; i < entries->count; i++)
        release(&entries->holds[i]);
    PyMem_Free(entries->holds);
    PyMem_Free(entries->tables);
    PyMem_Free(entries->tensors);
}
