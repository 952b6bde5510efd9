"""Results against scikit-learn's."""

import contextlib
import itertools
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

from support.daemon import PATIENCE, Daemon
from support.evaluating import evaluation_status, evaluator
from support.operating import crash

STEPS = itertools.count(1)
SHARES = [0.02, 0.15, 0.6]


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    with contextlib.closing(Daemon(tmp_path_factory.mktemp("relay"))) as daemon:
        yield evaluator(daemon.start())


def evaluate(relay, outputs, labels):
    step = next(STEPS)
    cuts = [int(share * len(labels)) for share in SHARES]
    for some, truth in zip(np.split(outputs, cuts), np.split(labels, cuts)):
        assert relay.report_eval(step, outputs=some, labels=truth)[0]
    return relay.finish_eval(step)


def binary_results(scores, labels):
    return {
        "accuracy": sk.accuracy_score(labels, scores > 0.5),
        "auc": sk.roc_auc_score(labels, scores),
        "log_loss": sk.log_loss(labels, scores),
        "mse": sk.mean_squared_error(labels, scores),
    }


def agrees(expected):
    return pytest.approx(expected, rel=0, abs=3.1e-5)


def clicks(random, count):
    scores = expit(random.normal(-6.5, 0.8, count)).astype(np.float32)
    return scores, (random.random(count) < scores).astype(np.int64)


def binary_case(name, random, count=200_000):
    chance = random.random(count)
    labels = random.random(count) < chance
    rising, by_label = np.argsort(chance), np.argsort(labels, kind="stable")
    return {
        "clicks": lambda: clicks(random, count),
        "tiny range": lambda: (0.5 + (chance - 0.5) * 1e-11, labels),
        "vanishing": lambda: (10 ** (-300 * (1 - chance)), labels.astype(np.uint8)),
        "ties": lambda: (np.round(chance, 1), labels.astype(np.float32)),
        "one score": lambda: (np.full(count, 0.25), labels.astype(np.int32)),
        "0 and 1": lambda: (np.clip(chance * 3 - 1, 0, 1), labels.astype(np.int8)),
        "0 and 1 in float32": lambda: (np.clip(chance * 3 - 1, 0, 1).astype("f4"), labels),
        "sorted": lambda: (chance[rising], labels[rising]),
        "workers with one class": lambda: (chance[by_label], labels[by_label]),
    }[name]()


@pytest.mark.parametrize(
    "name",
    [
        *("clicks", "tiny range", "vanishing", "ties", "one score", "0 and 1"),
        *("0 and 1 in float32", "sorted", "workers with one class"),
    ],
)
def test_probabilities(relay, name):
    scores, labels = binary_case(name, np.random.default_rng(1))
    assert evaluate(relay, scores, labels) == agrees(binary_results(scores, labels))


def test_shapes_types_and_strides_do_not_matter(relay):
    scores, labels = binary_case("ties", np.random.default_rng(2), 500)
    scores = np.round(scores * 8) / 8
    expected = agrees(binary_results(scores, labels))
    assert evaluate(relay, scores[:, None], labels) == expected
    assert evaluate(relay, scores, labels[:, None]) == expected
    assert evaluate(relay, scores.astype(">f8")[::-1], labels[::-1]) == expected
    assert evaluate(relay, scores.reshape(50, 10, 1), labels.reshape(50, 10)) == expected
    for narrow in (np.float16, ml_dtypes.bfloat16):
        widened = agrees(binary_results(scores.astype("f4"), labels))
        assert evaluate(relay, scores.astype(narrow), labels) == widened


def test_one_report_outside_0_and_1_makes_all_of_them_logits(relay):
    random = np.random.default_rng(3)
    logits = np.concatenate([random.random(900), random.normal(0, 3, 100)])
    labels = random.random(1000) < expit(logits)
    expected = binary_results(expit(logits), labels)
    expected["mse"] = sk.mean_squared_error(labels, logits)
    assert evaluate(relay, logits, labels) == agrees(expected)


@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize("as_logits", [False, True])
@pytest.mark.parametrize("one_hot", [False, True])
def test_classes(relay, classes, as_logits, one_hot):
    random = np.random.default_rng(4)
    labels = random.integers(classes, size=3000)
    logits = random.normal(size=(3000, classes)) + np.eye(classes)[labels]
    chances = softmax(logits, axis=1)
    outputs, truth = (
        logits if as_logits else chances,
        np.eye(classes)[labels] if one_hot else labels,
    )
    expected = {
        "accuracy": sk.accuracy_score(labels, chances.argmax(1)),
        "log_loss": sk.log_loss(labels, chances),
    }
    if classes == 2:
        expected["auc"] = sk.roc_auc_score(labels, chances[:, 1])
    if one_hot:
        expected["mse"] = sk.mean_squared_error(truth, outputs)
    assert evaluate(relay, outputs, truth) == agrees(expected)


def test_only_what_applies_is_given(relay):
    random = np.random.default_rng(5)
    outputs, targets = random.random((2, 400, 3))
    targets[:100, 0] = targets[:100, 0] > 0.5  # the first workers' share looks binary
    for columns in (0, slice(None)):
        error = sk.mean_squared_error(targets[:, columns], outputs[:, columns])
        assert evaluate(relay, outputs[:, columns], targets[:, columns]) == agrees({"mse": error})
    guesses, labels = random.integers(5, size=(2, 400))
    assert evaluate(relay, guesses, labels) == agrees(
        {"accuracy": np.mean(guesses == labels), "mse": np.mean((guesses - labels) ** 2)}
    )
    assert set(evaluate(relay, outputs[:, 0], np.ones(400))) == {"accuracy", "log_loss", "mse"}


def test_named_outputs_and_weighted_means(relay):
    step = next(STEPS)
    outputs = {"click": [0.75, 0.25], "price": [3.5, 1.5]}
    relay.report_eval(step, outputs=outputs, labels={"price": [2.5, 4.5], "click": [1, 1]})
    relay.report_eval(step, {"loss": np.float32(1), "click/accuracy": 1}, weight=6)
    relay.report_eval(step, {"loss": 5, "rare": np.array([2.0])}, weight=2)
    relay.report_eval(step, outputs={"click": [], "unseen": []}, labels=[])
    assert relay.finish_eval(step, expect=4) == pytest.approx(
        {
            "loss": 2,
            "rare": 2,
            "click/accuracy": 7 / 8,
            "click/log_loss": -np.log(0.75 * 0.25) / 2,
            "click/mse": (0.25**2 + 0.75**2) / 2,
            "price/mse": 5,
        }
    )


def test_the_mean_of_equal_values_is_that_value(relay):
    step = next(STEPS)
    values = {str(index): index / 10 for index in range(100)}
    for weight in (3, 7, 513):
        relay.report_eval(step, values, weight)
    assert relay.finish_eval(step) == values


@pytest.mark.unsanitized
def test_memory_and_disk_do_not_grow_with_the_examples(daemon):
    def peak():
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10

    random = np.random.default_rng(6)
    scores = random.random(4_000_000)
    labels = random.random(len(scores)) < scores
    relay = evaluator(daemon)
    before = peak()
    relay.report_eval(1, outputs=scores, labels=labels)
    assert peak() - before < 16 << 20
    assert sum(path.stat().st_size for path in daemon.journal.glob("ctr/eval/*")) < 4 << 20
    assert relay.finish_eval(1)["auc"] == pytest.approx(5 / 6, abs=1e-3)


WORKER = """
import sys, numpy, steprelay
socket, path, name, batches = sys.argv[1:]
share = numpy.load(path)
relay = steprelay.connect("ctr", socket, role="evaluator", timeout=120)
for index, (scores, labels) in enumerate(numpy.array_split(share, int(batches), axis=1)):
    sys.stdin.readline()
    accepted, _ = relay.report_eval(7, outputs=scores, labels=labels, report_id=f"{name}/{index}")
    print(accepted, flush=True)
"""


def test_four_processes_with_unequal_shares_and_a_daemon_that_is_killed(daemon, tmp_path):
    scores, labels = clicks(np.random.default_rng(7), 600_000)
    shares = np.split(np.array([scores, labels], "f4"), [500, 40_000, 150_000], axis=1)
    batches = 3

    def start(name):
        np.save(tmp_path / f"{name}.npy", shares[name])
        arguments = [daemon.socket, tmp_path / f"{name}.npy", str(name), str(batches)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return stack.enter_context(
            subprocess.Popen([sys.executable, "-c", WORKER, *arguments], **pipes)
        )

    with contextlib.ExitStack() as stack:
        workers = [start(name) for name in range(4)]
        for _ in range(batches):
            for worker in workers:
                print(file=worker.stdin, flush=True)
            for worker in workers:
                assert worker.stdout.readline() == "True\n"
                crash(daemon)
        assert start(2).communicate("", PATIENCE)[0] == "True\n" * batches  # a restarted worker
    assert evaluation_status(daemon)["open"] == [{"run": None, "step": 7, "reports": 12}]
    assert evaluator(daemon).finish_eval(7, expect=12) == agrees(binary_results(scores, labels))
