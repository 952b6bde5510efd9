"""Moves EasyRec's incremental save onto the relay. docs/frameworks.md shows where it goes."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import steprelay


def first_row(variable: Any) -> int:
    """Of a partition. A hash table's keys are whole already."""
    partition = getattr(variable, "_save_slice_info", None)
    is_hashed = "EmbeddingVariable" in type(variable).__name__
    return 0 if partition is None or is_hashed else int(partition.var_offset[0])


def on_relay(hook_class: Any, stream: str) -> Any:
    """A subclass of EasyRec's CheckpointSaverHook whose updates go to `stream`."""

    class RelayHook(hook_class):  # type: ignore[misc]
        relay: Any = None

        def begin(self) -> None:
            super().begin()
            self.tables = [table for table, _ in tf.get_collection("SPARSE_UPDATE_VARIABLES")]
            self.tensors = tf.get_collection("DENSE_UPDATE_VARIABLES")
            self.wanted = tf.placeholder(tf.int64, [None])
            self.lookups = [tf.gather(table, self.wanted) for table in self.tables]

        def after_create_session(self, session: Any, coordinator: Any) -> None:
            restored = int(session.run(self._global_step_tensor))
            if self.relay:  # the session was recovered from a checkpoint
                self.relay.close()
            self.relay = steprelay.connect(stream, start_step=restored)
            self.sparse_step = self.dense_step = restored
            try:
                self.stale = self.relay.stale_keys()
            except steprelay.Gap:
                self.stale = None
            super().after_create_session(session, coordinator)

        def stale_rows(self, id_: int, table: Any) -> Any:
            """Those in this partition, counted from its first row."""
            if "EmbeddingVariable" in type(table).__name__:
                if self.stale is None:
                    raise steprelay.Gap("a hash table cannot list its rows; export a full model")
                return self.stale.get(id_, [])
            if self.stale is None:
                return np.arange(int(table.shape[0]))
            rows = np.asarray(self.stale.get(id_, []), np.int64) - first_row(table)
            return rows[(rows >= 0) & (rows < int(table.shape[0]))]

        def _send_sparse(self, step: int, session: Any) -> None:
            if step <= self.sparse_step:
                return
            all_keys, all_values = session.run([self._sparse_indices, self._sparse_values])
            entries = []
            for table, lookup, keys, values in zip(self.tables, self.lookups, all_keys, all_values):
                id_ = int(self._sparse_name_to_ids[table.name])
                if len(stale := self.stale_rows(id_, table)):
                    keys = np.union1d(keys, stale).astype(keys.dtype)
                    values = session.run(lookup, {self.wanted: keys})
                entries.append(steprelay.Rows(id_, keys, values, key_offset=first_row(table)))
            self.relay.push_sparse(step, entries)
            self.sparse_step, self.stale = step, {}

        def _send_dense(self, step: int, session: Any) -> None:
            if step <= self.dense_step:
                return
            ids = [self._dense_name_to_ids[tensor.op.name] for tensor in self.tensors]
            self.relay.push_dense(step, map(steprelay.Tensor, ids, session.run(self.tensors)))
            self.dense_step = step

        def _save(self, session: Any, step: int) -> Any:
            self._send_dense(step, session)
            self._send_sparse(step, session)
            self.relay.flush("delivered")
            return super()._save(session, step)

        def end(self, session: Any) -> None:
            super().end(session)
            self.relay.close()

    return RelayHook
