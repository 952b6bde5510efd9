"""Publishing inside the training loop, as it is done without a relay. Neither way syncs."""

import contextlib

import confluent_kafka
from kafka import KafkaProducer

MAX_RECORD = 100_000_000


def grow_frame(header, arrays):
    """EasyRec's way: each array is added to all that came before."""
    frame = header
    for array in arrays:
        frame += array.tobytes()
    return frame


def write_with_flag(directory, name, pieces):
    with (directory / name).open("wb") as file:
        file.writelines(pieces)
    (directory / f"{name}.done").write_text(name)


def kafka_python_producer(brokers):
    return contextlib.closing(KafkaProducer(bootstrap_servers=brokers, max_request_size=MAX_RECORD))


def confluent_producer(brokers):
    settings = {"enable.idempotence": True, "message.max.bytes": MAX_RECORD}
    return confluent_kafka.Producer({"bootstrap.servers": brokers, **settings})
