"""TensorFlow restores the best checkpoint from what the relay kept."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
import torch

from support.evaluating import evaluator, keep_best, ranking
from support.operating import crash
from support.training import connect

LOSSES = {100: 0.5, 1000: 0.2, 1100: 0.3, 1200: 0.4, 1300: 0.2}


@pytest.mark.parametrize("name", ["model.ckpt", 'mod"èle'])
def test_latest_checkpoint_is_the_best_also_after_a_move(make_daemon, tmp_path, name):
    daemon = make_daemon()
    best = keep_best(daemon, metric="mse", mode="min")
    weights = tf.Variable(np.zeros(8, "f4"))
    with connect(daemon.start()) as relay:
        for step, loss in LOSSES.items():
            weights.assign(np.arange(8, dtype="f4") * step)
            prefix = tf.train.Checkpoint(weights=weights).write(f"{tmp_path}/saved/{name}-{step}")
            relay.report_eval(step, outputs=tf.constant([loss]), labels=tf.zeros(1))
            relay.finish_eval(step)
            relay.offer_checkpoint(step, prefix)
            shutil.rmtree(tmp_path / "saved")
            crash(daemon)
    daemon.stop()

    moved = best.rename(tmp_path / "moved")
    restored = tf.Variable(np.zeros(8, "f4"))
    tf.train.Checkpoint(weights=restored).read(tf.train.latest_checkpoint(moved)).assert_consumed()
    assert restored.numpy().tolist() == [1000 * index for index in range(8)]
    kept = tf.train.get_checkpoint_state(moved).all_model_checkpoint_paths
    assert [
        tf.train.load_variable(path, "weights/.ATTRIBUTES/VARIABLE_VALUE")[1] for path in kept
    ] == [
        1100,
        1300,
        1000,
    ]


def test_tensors_are_taken_as_they_are(daemon):
    relay = evaluator(daemon)
    logits = torch.tensor([[2.0, -1, 0], [0, 3, 1]], requires_grad=True)
    labels = torch.tensor([0, 2])
    loss = torch.nn.functional.cross_entropy(logits, labels)
    relay.report_eval(1, {"loss": loss, "half": tf.constant(0.5)}, weight=torch.tensor(2))
    relay.report_eval(1, outputs=logits.to(torch.bfloat16), labels=labels)
    expected = {"loss": loss.item(), "half": 0.5, "accuracy": 0.5, "log_loss": loss.item()}
    assert relay.finish_eval(1) == pytest.approx(expected)


def test_latest_checkpoint_finds_the_variables_of_a_saved_model(make_daemon, tmp_path):
    daemon = make_daemon()
    best = keep_best(daemon)
    model = tf.Module()
    model.weights = tf.Variable([1.5, 2.5])
    tf.saved_model.save(model, tmp_path / "export")
    assert evaluator(daemon.start()).offer_checkpoint(1, tmp_path / "export", {"auc": 1})
    shutil.rmtree(tmp_path / "export")
    loaded = tf.saved_model.load(best / ranking(best)[0]["path"])
    restored = tf.Variable([0.0, 0.0])
    tf.train.Checkpoint(weights=restored).read(tf.train.latest_checkpoint(best)).expect_partial()
    assert loaded.weights.numpy().tolist() == restored.numpy().tolist() == [1.5, 2.5]
