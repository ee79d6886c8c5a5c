"""The entry point. It imports nothing slow until Ctrl-C is taken care of."""

import os
import signal


def main() -> None:
    # Nothing is written yet, and an exception inside an import can come out as a traceback.
    usual = signal.signal(signal.SIGINT, lambda number, frame: os._exit(128 + number))
    from cnnviz_cli.cli import app

    app.main(when_ready=lambda: signal.signal(signal.SIGINT, usual))


if __name__ == "__main__":
    main()
