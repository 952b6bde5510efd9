"""A TensorFlow training loop that pushes the rows that its `IndexedSlices` gradients name.

    python tensorflow_loop.py CHECKPOINTS LAST_STEP

It goes on from the newest checkpoint in that folder. The stream `ctr` is at $STEPRELAY_SOCKET.
"""

from __future__ import annotations

import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import steprelay

ROWS, WIDTH, BATCH, CHECKPOINT_EVERY = 2000, 8, 64, 10


def build_model() -> Any:
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((2,), dtype="int64"),
            keras.layers.Embedding(ROWS, WIDTH),
            keras.layers.Flatten(),
            keras.layers.Dense(1),
        ]
    )


def rows_to_repair(relay: steprelay.Relay, restored: int) -> Any:
    if restored == 0:
        return np.arange(ROWS)  # replicas have nothing yet
    try:
        return relay.stale_keys().get(0, np.empty(0, np.int64))
    except steprelay.Gap:
        return np.arange(ROWS)


def train(checkpoints: str, last_step: int) -> Any:
    model = build_model()
    table, *dense = model.trainable_variables
    # Plain SGD changes only the rows in a gradient. With momentum or Adam, push every row.
    optimizer = keras.optimizers.SGD(0.5)
    saved_step, saved_run = tf.Variable(0, dtype=tf.int64), tf.Variable(0, dtype=tf.int64)
    checkpoint = tf.train.Checkpoint(model=model, step=saved_step, run=saved_run)
    manager = tf.train.CheckpointManager(checkpoint, checkpoints, max_to_keep=3)
    checkpoint.restore(manager.latest_checkpoint)
    restored = int(saved_step)

    def train_step(features: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            logits = model(features)[:, 0]
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables)
        return gradients[0].indices  # an IndexedSlices; its values are the gradient, not the rows

    compiled_step = tf.function(train_step)
    random = np.random.default_rng()
    with steprelay.connect("ctr", start_step=restored, start_run=int(saved_run) or None) as relay:
        pending = rows_to_repair(relay, restored)
        for step in range(restored + 1, last_step + 1):
            features = random.integers(ROWS, size=(BATCH, 2))
            touched = compiled_step(features, (features.sum(1) % 2).astype(np.float32))
            keys, pending = np.union1d(pending, touched), pending[:0]
            relay.push_sparse(step, [steprelay.Rows(0, keys, tf.gather(table, keys), "items")])
            relay.push_dense(step, [steprelay.Tensor(i, v.numpy()) for i, v in enumerate(dense)])
            if step % CHECKPOINT_EVERY == 0:
                relay.flush("delivered")
                saved_step.assign(step)
                saved_run.assign(relay.run)
                manager.save(step)
        relay.flush("delivered")
    return model


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
