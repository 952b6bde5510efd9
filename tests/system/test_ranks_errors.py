"""Ranks that disagree, and steps that can never be made."""

import struct

import numpy as np
import pytest

import steprelay
from steprelay import Rows
from support.client import frozen
from support.daemon import cli
from support.frames import table_for
from support.operating import METRICS, await_event, crash, metric, restart
from support.ranks import (
    dense_for,
    easyrec_content,
    job,
    joined,
    piece,
    published,
    push,
    stream_status,
)
from support.raw_client import INLINE, INVALID, PUSH, RawClient, message
from support.training import connect, directory_sink


def columns(first, end, keys=(1, 2, 3)):
    values = np.ones((len(keys), end - first), np.float32)
    return [Rows(9, np.array(keys), values, name="user", columns=(first, 8))]


BAD_STEPS = {
    "overlap": (columns(0, 5), columns(4, 8), "overlap"),
    "hole": (columns(0, 3), columns(5, 8), "hole"),
    "other keys": (columns(0, 4), columns(4, 8, (3, 2, 7)), "keys differ"),
    "fewer keys": (columns(0, 4), columns(4, 8, (1, 2)), "keys differ"),
}


def refusal(call, *arguments, **options):
    with pytest.raises(steprelay.Refused) as raised:
        call(*arguments, **options)
    return raised.value


def assert_ended(daemon, relays, *words):
    """Step 1 was whole. Every rank is told, also after a restart, and a new run goes out."""
    run, world_size = relays[0].run, len(relays)
    errors = [refusal(relay.flush, "delivered") for relay in relays]
    for stop in (crash, restart):
        stop(daemon)
        errors.append(refusal(push, relays[0], [99]))
        errors.append(refusal(connect, daemon, run=run, rank=1, world_size=world_size))
    for error in errors:
        assert error.reason == "ranks"
        assert all(word in str(error) for word in [*words, f"ended run {run}"]), error
    assert words[0] in stream_status(daemon)["run_error"]
    assert not daemon.status()["healthy"]
    assert words[0] in await_event(daemon, "run_ended")["error"]

    with job(daemon, 2, run=run + 1, start_step=100) as new:
        for relay in new:
            push(relay, [101])
        relay.flush("delivered")
    assert published(daemon.archive) == ["sparse_update_1", "sparse_update_101"]
    assert easyrec_content(daemon.archive, 4)["sparse_update_1"] == joined(1, world_size)
    assert stream_status(daemon)["run_error"] is None


@pytest.mark.parametrize("fault", BAD_STEPS)
def test_a_step_that_cannot_be_joined_ends_the_run(daemon, fault):
    *pieces, words = BAD_STEPS[fault]
    with job(daemon, 3) as relays:
        # All at once, so that the steps after the bad one are whole as soon as it is.
        with frozen(daemon):
            for relay, rows in zip(relays, [pieces[0], [], pieces[1]]):
                relay.push_sparse(1, piece(1, relay.rank))
                relay.push_sparse(2, rows)
                relay.push_sparse(3, piece(3, relay.rank))
            relays[2].push_dense(3, dense_for(3))
        assert_ended(daemon, relays, words, "step 2", '"user"', "rank 0", "rank 2")


def test_the_rank_that_completes_a_bad_step_learns_it_with_its_durable(make_daemon):
    daemon = make_daemon(metrics=METRICS).start()
    with job(daemon, 2) as (first, second):
        first.push_sparse(1, columns(0, 5))
        first.flush("durable")
        with frozen(daemon):
            second.push_sparse(1, columns(4, 8))
        assert "overlap" in str(refusal(second.close))
    assert metric(daemon.metrics(), "run_ended") == 1
    daemon.stop()
    assert "has ended" in cli("verify", daemon.journal).stdout


def test_one_writers_slices_with_a_hole_let_nothing_later_out(daemon):
    with job(daemon, 1) as (relay,):
        with frozen(daemon):
            relay.push_sparse(1, columns(0, 5))
            relay.push_dense(1, dense_for(1))
            relay.push_sparse(2, piece(2, 0))
        assert "hole" in str(refusal(relay.flush, "delivered"))
    restart(daemon)
    assert stream_status(daemon)["last_step"]["sparse"] is None
    assert daemon.sink()["backlog_updates"] == 0
    assert published(daemon.archive) == []


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([2, 3], [3], "rank 1 went on to sparse step 3 without step 2, which rank 0 pushed"),
        ([3], [2], "rank 0 went on to sparse step 3 without step 2, which rank 1 pushed"),
    ],
)
def test_a_skipped_step_ends_the_run(daemon, first, second, words):
    with job(daemon, 2) as relays:
        push(relays[0], [1, *first])
        push(relays[1], [1])
        with frozen(daemon):
            relays[1].push_sparse(second[0], [])
        assert_ended(daemon, relays, words)


def test_pieces_that_the_format_carries_only_apart_end_the_run(make_daemon, tmp_path):
    daemon = make_daemon(sinks={"archive": directory_sink(tmp_path / "a", format="safetensors")})
    with job(daemon.start(), 2) as relays:
        with frozen(daemon):
            for relay in relays:
                relay.push_sparse(1, [Rows(*table_for(1, id_=relay.rank), name="user")])
        for relay in relays:
            error = refusal(relay.flush, "delivered")
            assert all(words in str(error) for words in ("ranks 0-1 together", "user")), error
    assert (daemon.sink()["state"], published(tmp_path / "a")) == ("ok", [])


def test_the_entries_of_all_ranks_together_have_a_limit(daemon):
    rows = [Rows(*table_for(1, rows=1))] * 14_000
    with job(daemon, 5) as relays:
        for relay in relays[1:]:
            relay.push_sparse(1, rows)
            relay.flush("durable")
        with pytest.raises(steprelay.Refused, match="70000 entries"):
            relays[0].push_sparse(1, rows)
            relays[0].flush("delivered")


def test_a_step_above_the_quota_ends_the_run(make_daemon):
    daemon = make_daemon(journal={"max_bytes": "256KiB"}).start()
    with job(daemon, 3) as relays:
        for relay in relays:
            push(relay, [1])
        push(relays[0], [2], rows=5000)
        push(relays[1], [2], rows=5000)
        with frozen(daemon):
            relays[2].push_sparse(2, piece(2, 2, 5000))
        assert_ended(
            daemon, relays, "step 2 has 360000 bytes from ranks 0-1 and rank 2", "max_bytes"
        )


def test_a_rank_that_pushes_only_dense_updates_cannot_pile_them_up(make_daemon):
    daemon = make_daemon(journal={"max_bytes": "64KiB"}).start()
    with job(daemon, 2) as relays:
        push(relays[0], [1, 2])
        push(relays[1], [1])
        with frozen(daemon):
            for step in range(2, 6):
                relays[1].push_dense(step, [steprelay.Tensor(0, np.ones(8000, np.float32))])
        assert_ended(daemon, relays, "rank 1 went on to dense step 5 without sparse step 2")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"world_size": 4}, "rank 1 has world_size 4, but rank 2 began"),
        ({"hosts": 2, "host": 1}, "rank 1 is on host 1 of 2, but rank 2 began"),
        ({"start_step": 6}, "rank 1 has start_step 6, but rank 2 began"),
        ({"start_run": 8}, "rank 1 has start_run 8, but rank 2 began"),
    ],
)
def test_a_rank_that_disagrees_is_refused_and_the_run_goes_on(
    make_daemon, tmp_path, options, words
):
    daemon = make_daemon(sinks={"archive": directory_sink(tmp_path / "a", format="safetensors")})
    agreed = {"run": steprelay.new_run(), "world_size": 3, "start_step": 5, "start_run": 7}
    connect(daemon.start(), rank=2, **agreed).close()
    for _ in range(2):
        error = refusal(connect, daemon, rank=1, **{**agreed, **options})
        assert (error.reason, words in str(error)) == ("ranks", True), error
        crash(daemon)
    with job(daemon, **agreed) as relays:
        for relay in relays:
            push(relay, [6])
        relay.flush("delivered")
    assert published(tmp_path / "a") == ["sparse_update_6.safetensors"]


def test_a_rank_has_one_writer(daemon):
    with job(daemon, 2) as relays:
        error = refusal(connect, daemon, run=relays[0].run, rank=1, world_size=2)
    assert error.reason == "second_writer"
    assert "rank 1 of stream ctr" in str(error)


def test_a_table_keeps_its_width_on_every_rank(daemon):
    with job(daemon, 2) as (first, second):
        push(first, [1])
        with frozen(daemon):
            second.push_sparse(1, [Rows(0, np.arange(2), np.ones((2, 5), np.float32))])
        assert "rank 1: sparse step 1, table 0" in str(refusal(second.flush, "durable"))
        push(second, [1])
        second.flush("delivered")
    assert easyrec_content(daemon.archive, 4) == {"sparse_update_1": joined(1, 2)}


def test_a_relay_joins_at_most_1024_ranks(daemon):
    error = refusal(connect, daemon, run=steprelay.new_run(), rank=0, world_size=1025)
    assert "at most 1024 ranks" in str(error)


@pytest.mark.parametrize("config", [b"{", b"[1]", b'{"a": 1} x'])
def test_a_state_config_must_be_a_json_object(make_daemon, tmp_path, config):
    daemon = make_daemon(sinks={"archive": directory_sink(tmp_path / "a", format="safetensors")})
    body = struct.pack("<QQIIq", 1, INLINE, 2, 0, 1) + config
    with RawClient(daemon.start(), "ctr") as client:
        client.send(message(PUSH, body)).expect_refusal(INVALID, "not a JSON object")
