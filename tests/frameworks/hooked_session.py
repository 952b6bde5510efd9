"""Trains a partitioned table in a session with the relay's hook: to step 7, then from the
checkpoint of step 5 to step 6. EasyRec needs an older TensorFlow and its own operators, so
TensorFlow's saver hook stands in for its subclass, with the members that the example uses."""

import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from easyrec_hook import on_relay

ROWS, WIDTH = 60, 4


class SaverHook(tf.train.CheckpointSaverHook):
    def __init__(self, folder, parts, touched):
        # By name, as EasyRec does.
        super(SaverHook, self).__init__(str(folder), save_steps=5)  # noqa: UP008
        self._sparse_name_to_ids = {part.name: "0" for part in parts}
        self._dense_name_to_ids = {"bias": 0}
        self._sparse_indices = touched
        self._sparse_values = [tf.gather(*pair) for pair in zip(parts, touched)]

    def after_run(self, context, values):
        super().after_run(context, values)
        step = context.session.run(self._global_step_tensor)
        self._send_dense(step, context.session)
        self._send_sparse(step, context.session)


def train(folder, last_step, checkpoint=None):
    with tf.Graph().as_default():
        step = tf.train.get_or_create_global_step()
        table = tf.get_variable("table", (ROWS, WIDTH), partitioner=tf.fixed_size_partitioner(2))
        bias = tf.get_variable("bias", (WIDTH,))
        tf.add_to_collection("DENSE_UPDATE_VARIABLES", bias)
        parts, touched, changes = list(table), [], [bias.assign_add(tf.random.normal((WIDTH,)))]
        for part in parts:
            tf.add_to_collection("SPARSE_UPDATE_VARIABLES", (part, tf.int64))
            touched.append(tf.Variable(np.zeros(3, np.int64), trainable=False))
            keys = touched[-1].assign(tf.random.uniform((3,), 0, ROWS // 2, tf.int64))
            changes.append(tf.scatter_add(part, keys, tf.random.normal((3, WIDTH))))
        changes.append(step.assign_add(1))
        whole = tf.concat(parts, 0)
        creator = tf.train.ChiefSessionCreator(checkpoint_filename_with_path=checkpoint)
        with tf.train.MonitoredSession(creator, [SaverHook(folder, parts, touched)]) as session:
            while session.run(changes)[-1] < last_step:
                pass
            return session.run_step_fn(lambda step_context: step_context.session.run([whole, bias]))


if __name__ == "__main__":
    home = Path(sys.argv[1])
    on_relay(SaverHook, "ctr")
    first_table, _ = train(home / "first", 7)
    table, bias = train(home / "second", 6, str(home / "first/model.ckpt-5"))
    np.savez(home / "weights.npz", first_table=first_table, table=table, bias=bias)
