"""rsyslog as a relay: a Unix socket in, a synced disk queue, omkafka out. It carries only text."""

import contextlib
import socket
import subprocess
import tempfile

from bench.inline import MAX_RECORD
from support.daemon import BUILD, PATIENCE, eventually

UNPACKED = BUILD / "bench/rsyslog"
CONFIG = """
global(workDirectory="{home}" maxMessageSize="{size}" parser.escapeControlCharactersOnReceive="off")
module(load="imptcp")
module(load="omkafka")
template(name="raw" type="string" string="%rawmsg%")
ruleset(name="relay" queue.type="Disk" queue.filename="queue" queue.maxFileSize="64m"
        queue.checkpointInterval="1" queue.syncQueueFiles="on" queue.size="1000000") {{
    action(type="omkafka" broker=["{brokers}"] topic="{topic}" template="raw"
           partitions.useFixed="0"
           confParam=["enable.idempotence=true", "acks=all", "message.max.bytes={max_record}"])
}}
input(type="imptcp" path="{socket}" ruleset="relay" maxFrameSize="{size}")
"""


@contextlib.contextmanager
def rsyslog(home, brokers, topic, text):
    """Gives a function that sends `text` so many times."""
    with tempfile.TemporaryDirectory() as short, socket.socket(socket.AF_UNIX) as connection:
        path = f"{short}/in.sock"
        values = {"home": home, "brokers": brokers, "topic": topic, "socket": path}
        config = home / "rsyslog.conf"
        config.write_text(CONFIG.format(size=len(text) + 1024, max_record=MAX_RECORD, **values))
        (modules,) = UNPACKED.glob("usr/lib/*/rsyslog")
        command = [
            UNPACKED / "usr/sbin/rsyslogd",
            "-n",
            "-iNONE",
            "-f",
            config,
            "-M",
            f"{modules}/",
        ]
        framed = b"%d " % len(text) + text

        def send(count):
            for _ in range(count):
                connection.sendall(framed)

        with subprocess.Popen(command) as process:
            try:
                eventually(lambda: connection.connect_ex(path) == 0, "rsyslog's socket")
                connection.settimeout(PATIENCE)
                yield send
            finally:
                process.kill()
