"""The `terrafit` command."""

import signal
import sys

from pipeline.formats.read_ahead import start_prefetch
from pipeline.runtime.process import configure_process, get_exit_status, handle_signal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    try:
        _start_command()
    except KeyboardInterrupt as interrupt:  # The signal arrived before any job began.
        sys.exit(get_exit_status(interrupt))


def _start_command() -> None:
    configure_process()
    if sys.argv[1:2] in (["run"], ["ingest"], ["update"]):
        start_prefetch(sys.argv[2:])
    for signal_number in STOP_SIGNALS:
        handle_signal(signal_number, _raise_interrupt)
    from pipeline.cli.app import app  # Not a lazy import, because `app` is also the name of the submodule.

    app()


def _raise_interrupt(signal_number: int, _: object) -> None:
    """Unwind as Ctrl-C does. A second signal ends the process at once, which the store survives too."""
    for other in STOP_SIGNALS:
        handle_signal(other, signal.SIG_DFL)
    raise KeyboardInterrupt(signal_number)
