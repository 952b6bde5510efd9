"""Moves EasyRec's incremental save onto the relay. docs/frameworks.md shows where it goes."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import steprelay


def is_hashed(table: Any) -> bool:
    return "EmbeddingVariable" in str(type(table))


def first_row(table: Any) -> int:
    """Of a partition. A hash table's keys are whole already."""
    partition = getattr(table, "_save_slice_info", None)
    return 0 if partition is None or is_hashed(table) else int(partition.var_offset[0])


def stale_rows(stale: dict[int, Any] | None, id_: int, table: Any) -> Any:
    """Those in this partition, counted from its first row. `stale` is None after a Gap."""
    if stale is None and is_hashed(table):
        # Raising would stop every restart of this job, also its first on a new sink.
        logging.error("%s cannot be repaired; give serving a full export", table.name)
        return []
    if stale is None:
        return np.arange(int(table.shape[0]))
    rows = np.asarray(stale.get(id_, []), np.int64) - first_row(table)
    return rows if is_hashed(table) else rows[(rows >= 0) & (rows < int(table.shape[0]))]


def on_relay(hook_class: Any, stream: str) -> None:
    """Makes EasyRec's CheckpointSaverHook send its updates to `stream`.

    The class is changed in place. A subclass could not take its name, by which it calls `super`.
    """
    old_begin, old_after_create_session = hook_class.begin, hook_class.after_create_session
    old_save, old_end = hook_class._save, hook_class.end

    def begin(self: Any) -> None:
        old_begin(self)
        self.relay = None
        self.tables = [table for table, _ in tf.get_collection("SPARSE_UPDATE_VARIABLES")]
        self.tensors = tf.get_collection("DENSE_UPDATE_VARIABLES")
        self.wanted = tf.placeholder(tf.int64, [None])
        self.lookups = []
        for table in self.tables:
            with tf.colocate_with(table):  # or the table would travel from its parameter server
                self.lookups.append(tf.gather(table, self.wanted))

    def after_create_session(self: Any, session: Any, coordinator: Any) -> None:
        restored = int(session.run(self._global_step_tensor))
        if self.relay:  # the session was recovered from a checkpoint
            self.relay.close()
        self.relay = steprelay.connect(stream, start_step=restored)
        self.sparse_step = self.dense_step = restored
        try:
            self.stale = self.relay.stale_keys()
        except steprelay.Gap:
            self.stale = None
        old_after_create_session(self, session, coordinator)

    def _send_sparse(self: Any, step: int, session: Any) -> None:
        if step <= self.sparse_step:
            return
        all_keys, all_values = session.run([self._sparse_indices, self._sparse_values])
        entries = []
        for table, lookup, keys, values in zip(self.tables, self.lookups, all_keys, all_values):
            id_ = int(self._sparse_name_to_ids[table.name])
            if len(stale := stale_rows(self.stale, id_, table)):
                keys = np.union1d(keys, stale).astype(keys.dtype)
                values = session.run(lookup, {self.wanted: keys})
            entries.append(steprelay.Rows(id_, keys, values, key_offset=first_row(table)))
        self.relay.push_sparse(step, entries)
        self.sparse_step, self.stale = step, {}

    def _send_dense(self: Any, step: int, session: Any) -> None:
        if step <= self.dense_step:
            return
        ids = [self._dense_name_to_ids[tensor.op.name] for tensor in self.tensors]
        self.relay.push_dense(step, map(steprelay.Tensor, ids, session.run(self.tensors)))
        self.dense_step = step

    def _save(self: Any, session: Any, step: int) -> Any:
        self._send_dense(step, session)
        self._send_sparse(step, session)
        self.relay.flush("delivered")
        return old_save(self, session, step)

    def end(self: Any, session: Any) -> None:
        old_end(self, session)
        self.relay.close()

    for method in begin, after_create_session, _send_sparse, _send_dense, _save, end:
        setattr(hook_class, method.__name__, method)
